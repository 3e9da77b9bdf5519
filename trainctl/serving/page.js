// The status is polled outside Gradio's queue, where it would take visitors' places and raise errors once the run ends.
(async () => {
  for (let closed = null; !closed; await new Promise((wake) => setTimeout(wake, 1000))) {
    const [run, notice] = ["run", "closed"].map((id) => document.getElementById(id));
    if (!run) continue;
    try {
      const status = await (await fetch(new URL("status", location.origin + location.pathname))).json();
      if (status.html) run.innerHTML = status.html;
      notice.textContent = closed = status.closed;
    } catch {
      notice.textContent = "The server does not answer.";
    }
    run.classList.toggle("stale", notice.textContent !== "");
  }
})();
