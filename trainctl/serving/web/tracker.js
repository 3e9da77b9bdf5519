// Shows an output only beside the input that it belongs to. Each request gets a random id, its ticket, and the server's
// updates carry it back. Only updates with the current ticket are shown, however late or out of order the others come.
// Gradio calls these functions with the values of components. What they return goes to the server or the output.
window.requestTracker = (() => {
  const UNCHANGED = { __type__: "update" };
  let current = null; // the latest request: { ticket, inputKey, pending, hasOutput }

  const keyOf = (inputs) => JSON.stringify(inputs.map((value) => value?.path ?? value ?? ""));

  function showNote(text, isError = false) {
    const note = document.getElementById("note");
    note.textContent = text;
    note.classList.toggle("fault", isError);
  }

  function cancel() {
    if (!current?.pending) return;
    current.pending = false;
    const options = { method: "POST", headers: { "content-type": "application/json" } };
    const url = new URL("withdraw", location.origin + location.pathname);
    // A server that has gone has nothing to cancel, and the status says that it has gone.
    fetch(url, { ...options, body: JSON.stringify({ ticket: current.ticket }) }).catch(() => {});
  }

  function clear() {
    cancel();
    current = null;
    showNote("");
  }

  return {
    // Cancel the request, and keep its note.
    cancel,

    // Cancel the request, and remove its note.
    clear,

    // Start a request in place of the current one, and return the values to send.
    submit(inputs, settings) {
      cancel();
      const ticket = crypto.getRandomValues(new Uint32Array(4)).join("-");
      current = { ticket, inputKey: keyOf(inputs), pending: true, hasOutput: false };
      showNote("Waiting for the model.");
      return [...inputs, ...settings, ticket];
    },

    // Return the output to show for an update from the server.
    receive(update, inputs, blank) {
      if (!current?.pending || update?.ticket !== current.ticket) return UNCHANGED;
      if (keyOf(inputs) !== current.inputKey) return UNCHANGED;
      current.pending = !update.last;
      current.hasOutput ||= update.answer !== null;
      showNote(update.note, update.fault);
      return update.answer ?? blank;
    },

    // Cancel the request and clear the output, if the inputs are no longer those that were submitted.
    edit(inputs, blank) {
      if (keyOf(inputs) === current?.inputKey) return UNCHANGED;
      clear();
      return blank;
    },

    // Cancel the request, and keep its output so far.
    stop() {
      if (!current?.pending) return;
      cancel();
      showNote(current.hasOutput ? `Stopped. ${document.getElementById("note").textContent}` : "Stopped.");
    },

    // Report that a pending request has lost its server.
    fail() {
      if (current?.pending) showNote("The server did not answer. It is busy, or it has gone.", true);
    },
  };
})();
