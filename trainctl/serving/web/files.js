// Refuses a file that cannot be uploaded, and says why. Gradio would remove the current image first, and give no reason.
(() => {
  // Return why the files cannot be uploaded, or "" if they can.
  function uploadError(files, { maxMb, suffixes }) {
    const takesImages = suffixes === undefined;
    if (files.length !== 1) return `The page takes one ${takesImages ? "image " : ""}file at a time.`;
    const [file] = files;
    if (takesImages && !file.type.startsWith("image/")) return `${file.name} is not an image.`;
    if (suffixes && !suffixes.split(" ").some((suffix) => file.name.toLowerCase().endsWith(suffix))) {
      return `${file.name} does not end in ${suffixes.replaceAll(" ", " or ")}.`;
    }
    if (file.size > maxMb * 1e6) return `${file.name} is larger than the limit of ${maxMb} MB.`;
    return "";
  }

  function check(event, files) {
    const refusal = document.getElementById("refusal");
    refusal.textContent = uploadError(files, refusal.dataset);
    if (!refusal.textContent) return;
    event.preventDefault();
    event.stopPropagation();
    event.target.dispatchEvent(new DragEvent("dragleave", { bubbles: true })); // ends Gradio's highlight
  }

  function onDrop(event) {
    if (event.target.closest("#image, #file")) check(event, event.dataTransfer.files);
  }

  function onChange(event) {
    if (event.target.closest("#image, #file") && event.target.files?.length) check(event, event.target.files);
  }

  addEventListener("drop", onDrop, { capture: true });
  addEventListener("change", onChange, { capture: true });
})();
