// The served page: send the prompt, and draw the answer as the report would.

async function scored(text, isChat) {
  const body = JSON.stringify({ prompts: [isChat ? JSON.parse(text) : text], explain: true });
  const reply = await fetch("score", { method: "POST", headers: { "Content-Type": "application/json" }, body });
  const answer = await reply.json();
  if (!reply.ok) throw new Error(answer.detail);
  return answer;
}

function verdict(text, answer) {
  const [result] = answer.results;
  const unexplained = result.reason ? `It could not be scored, so it is flagged: ${result.reason}` : "This detector has no SAE features, so there are no attributions.";
  return [
    element("h3", "", result.flagged ? badge("flagged", "missed") : badge("passed")),
    facts([["Score", signed(result.score)], ["Threshold", signed(answer.threshold)]]),
    element("div", "prompt", visible(text)),
    ...(result.attribution ? attributionColumns(result.attribution, answer) : [element("p", "quiet", unexplained)]),
  ];
}

document.getElementById("ask").addEventListener("submit", async (event) => {
  event.preventDefault();
  const [prompt, isChat, submit, detail] = ["prompt", "is-chat", "score", "detail"].map((id) => document.getElementById(id));
  const text = prompt.value;
  submit.disabled = true;
  try {
    detail.replaceChildren(...verdict(text, await scored(text, isChat.checked)));
  } catch (error) {
    detail.replaceChildren(element("p", "notice", `Not scored: ${error.message}`));
  } finally {
    submit.disabled = false;
  }
});
