// Holds a chat's history and draws it. The history is in this tab alone, and goes to the server with each message.
// Texts reach the page only through `textContent`, so none is read as HTML or Markdown.
window.chatPage = (() => {
  const LEFT_OUT = "The faded turns no longer fit, and the model does not see them.";
  const NEAR_END_PIXELS = 40;
  let history = []; // the exchanges that the model still sees, each { message, reply, bubbles }
  let pending = null; // the exchange whose reply is being written. Its reply is null until the model responds
  let request = null; // what the latest message sends: { message, pairs, ticket }

  const transcript = () => document.getElementById("chat");
  const messageBox = () => document.querySelector("#message textarea");

  function setMessageBox(text) {
    messageBox().value = text;
    messageBox().dispatchEvent(new Event("input", { bubbles: true })); // Gradio keeps a copy of the value
  }

  function addBubble(className, text) {
    const bubble = Object.assign(document.createElement("p"), { className, textContent: text, dir: "auto" });
    transcript().append(bubble);
    return bubble;
  }

  function scrollToEnd() {
    transcript().scrollTop = transcript().scrollHeight;
  }

  // Move the message from its box to the transcript. Return false if there is none, or a reply is being written.
  function begin() {
    const message = messageBox().value;
    if (pending || !message.trim()) return false;
    const [ticket] = requestTracker.submit([], []);
    request = { message, pairs: history.map((exchange) => [exchange.message, exchange.reply]), ticket };
    pending = { message, reply: null, bubbles: [addBubble("message", message), addBubble("reply", "")] };
    pending.bubbles[1].ariaBusy = "true";
    setMessageBox("");
    scrollToEnd();
    return true;
  }

  // Keep the pending exchange. If the model has not responded, its message goes back to the box instead.
  function finish() {
    if (!pending) return;
    if (pending.reply === null) {
      pending.bubbles.forEach((bubble) => bubble.remove());
      setMessageBox([pending.message, messageBox().value].filter(Boolean).join("\n"));
    } else {
      pending.bubbles[1].ariaBusy = "false";
      history.push(pending);
    }
    pending = null;
  }

  function leaveOut(count) {
    for (const exchange of history.splice(0, count)) {
      exchange.bubbles.forEach((bubble) => bubble.classList.add("left-out"));
    }
  }

  // The transcript follows a growing reply, unless the user has scrolled back.
  function showReply(text) {
    const { scrollHeight, scrollTop, clientHeight } = transcript();
    pending.reply = text;
    pending.bubbles[1].textContent = text;
    if (scrollHeight - scrollTop - clientHeight < NEAR_END_PIXELS) scrollToEnd();
  }

  function onClick(event) {
    if (event.target.closest("#send") && !begin()) event.stopPropagation();
  }

  function onKeyDown(event) {
    if (event.target !== messageBox() || event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    document.getElementById("send").click();
  }

  // These run before Gradio's own listeners, which cannot decide against sending.
  addEventListener("click", onClick, { capture: true });
  addEventListener("keydown", onKeyDown, { capture: true });

  return {
    // Return the values to send for the latest message.
    request(settings) {
      return [request.message, request.pairs, ...settings, request.ticket];
    },

    // Show an update from the server.
    receive(update) {
      if (!pending || update?.ticket !== request.ticket) return;
      if (update.answer) {
        if (pending.reply === null) leaveOut(update.answer.left_out);
        showReply(update.answer.reply);
      }
      const explains = !update.fault && transcript().querySelector(".left-out");
      requestTracker.receive({ ...update, note: explains ? `${update.note} ${LEFT_OUT}` : update.note }, []);
      if (update.last) finish();
    },

    // End the reply, and keep what has been written of it.
    stop() {
      requestTracker.stop();
      finish();
    },

    // Give up a request that the server has not taken, or has lost.
    fail() {
      if (!pending) return;
      requestTracker.fail();
      requestTracker.cancel();
      finish();
    },

    // Start a new chat. The system prompt, the settings and an unsent message stay.
    clear() {
      requestTracker.clear();
      history = [];
      pending = null;
      transcript().replaceChildren();
      messageBox().focus();
    },
  };
})();
