// Keeps the run's status current. It is polled outside Gradio's queue, where it would take the places of requests.
(() => {
  // This runs in a worker, because a browser slows the timers of a hidden tab until they miss the run's last status.
  async function poll(url) {
    for (;;) {
      try {
        const response = await fetch(url, { signal: AbortSignal.timeout(10000) });
        postMessage(response.ok ? await response.json() : null);
      } catch {
        postMessage(null);
      }
      await new Promise((resolve) => setTimeout(resolve, 500));
    }
  }

  let lastStatus = null;

  function show(status) {
    const run = document.getElementById("run");
    const notice = document.getElementById("closed");
    if (!run) return;
    if (status && status.server !== run.dataset.server) {
      // A resumed run, or another one, has this address now. It has neither these uploads nor these weights.
      worker.terminate();
      location.reload();
      return;
    }
    if (status) {
      if (status.html !== lastStatus?.html) run.innerHTML = status.html;
      notice.textContent = status.closed;
      lastStatus = status;
    } else if (!lastStatus?.closed) {
      notice.textContent = "The server does not answer.";
      const phase = run.querySelector(".phase");
      if (phase) Object.assign(phase, { className: "phase", textContent: "disconnected" });
      lastStatus = null;
      requestTracker.fail();
    }
    if (!status) chatPage.fail(); // Gradio reports no failure for a request that reaches no server
    run.classList.toggle("stale", notice.textContent !== "");
  }

  const url = new URL("status", location.origin + location.pathname);
  const source = new Blob([`(${poll})(${JSON.stringify(url)})`], { type: "text/javascript" });
  const worker = new Worker(URL.createObjectURL(source));
  worker.onmessage = (message) => show(message.data);
})();
