// Keeps an answer beside its own input. Each question gets a ticket, and the server's updates carry it back.
// Only updates with the current ticket are shown, however late or out of order the others come.
// Gradio calls these functions with the values of components. What they return goes to the server or the answer's box.
window.question = (() => {
  const KEEP = { __type__: "update" };
  let current = null; // its ticket, what was asked, and whether updates are still due

  const identity = (inputs) => JSON.stringify(inputs.map((value) => value?.path ?? value ?? ""));

  function say(text, fault = false) {
    const note = document.getElementById("note");
    note.textContent = text;
    note.classList.toggle("fault", fault);
  }

  function withdraw() {
    if (!current?.open) return;
    current.open = false;
    const request = { method: "POST", headers: { "content-type": "application/json" } };
    const url = new URL("withdraw", location.origin + location.pathname);
    // A server that has gone has nothing to withdraw, and the status says that it has gone.
    fetch(url, { ...request, body: JSON.stringify({ ticket: current.ticket }) }).catch(() => {});
  }

  return {
    ask(inputs, settings) {
      withdraw();
      const ticket = crypto.getRandomValues(new Uint32Array(4)).join("-");
      current = { ticket, asked: identity(inputs), open: true, begun: false };
      say("Waiting for the model.");
      return [...inputs, ...settings, ticket];
    },

    receive(update, inputs, blank) {
      if (!current?.open || update?.ticket !== current.ticket || identity(inputs) !== current.asked) return KEEP;
      current.open = !update.last;
      current.begun ||= update.answer !== null;
      say(update.note, update.fault);
      return update.answer ?? blank;
    },

    edit(inputs, blank) {
      if (identity(inputs) === current?.asked) return KEEP;
      withdraw();
      current = null;
      say("");
      return blank;
    },

    stop() {
      if (!current?.open) return;
      withdraw();
      say(current.begun ? `Stopped. ${document.getElementById("note").textContent}` : "Stopped.");
    },

    fail() {
      if (current?.open) say("The server did not answer. It is busy, or it has gone.", true);
    },
  };
})();
