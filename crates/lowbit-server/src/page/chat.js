// The built-in chat page. Messages are inserted as text nodes and never parsed as HTML.

const SSE_DATA_PREFIX = "data: ";
// The log follows new output only while it is scrolled to within this distance of the bottom.
const AUTOSCROLL_THRESHOLD_PIXELS = 40;

const modelHeading = document.getElementById("model");
const apiKeyInput = document.getElementById("api-key");
const clearButton = document.getElementById("clear");
const messageLog = document.getElementById("log");
const statusOutput = document.getElementById("status");
const promptForm = document.getElementById("form");
const promptInput = document.getElementById("prompt");
const sendButton = document.getElementById("send");

let messages = [];
// The controller of the request in flight, or null when the page is idle.
let abortController = null;

function showStatus(text, isError = false) {
  statusOutput.textContent = text;
  statusOutput.classList.toggle("error", isError);
}

function createParagraph(className, text) {
  const element = document.createElement("p");
  element.className = className;
  element.textContent = text;
  return element;
}

async function fetchApi(path, options = {}) {
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${apiKeyInput.value}` };
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) apiKeyInput.hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

// Yields the JSON payload of each server-sent event, skipping keep-alive comments and "[DONE]".
async function* readChunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let incompleteLine = "";
  while (true) {
    const { done, value } = await reader.read();
    if (done) return;

    const lines = (incompleteLine + value).split("\n");
    incompleteLine = lines.pop();
    for (const line of lines) {
      if (line.startsWith(`${SSE_DATA_PREFIX}{`)) yield JSON.parse(line.slice(SSE_DATA_PREFIX.length));
    }
  }
}

// Streams the response to `history` into the message `reply` and into `responseElement`.
async function streamCompletion(history, reply, responseElement) {
  const body = JSON.stringify({ messages: history, stream: true, stream_options: { include_usage: true } });
  const response = await fetchApi("v1/chat/completions", { method: "POST", body, signal: abortController.signal });

  let reasoningElement = null;
  let firstTokenTime = 0;
  let chunkCount = 0;
  let statusSuffix = "";
  for await (const { error, choices: [choice] = [], usage } of readChunks(response)) {
    if (error) throw new Error(error.message);
    if (choice?.finish_reason === "length") statusSuffix = "; the context is full";

    const distanceToBottom = messageLog.scrollHeight - messageLog.scrollTop - messageLog.clientHeight;
    const { content = "", reasoning_content: reasoning = "" } = choice?.delta ?? {};
    reply.content += content;
    reply.reasoning_content += reasoning;
    responseElement.append(content);
    if (reasoning) {
      reasoningElement ??= messageLog.insertBefore(createParagraph("reasoning", ""), responseElement);
      reasoningElement.append(reasoning);
    }
    if (distanceToBottom < AUTOSCROLL_THRESHOLD_PIXELS) messageLog.scrollTop = messageLog.scrollHeight;

    // The chunk count approximates the token count until the last chunk reports it.
    firstTokenTime ||= performance.now();
    const tokenCount = usage?.completion_tokens ?? ++chunkCount;
    const tokensPerSecond = (1000 * (tokenCount - 1)) / Math.max(performance.now() - firstTokenTime, 1);
    showStatus(`${tokenCount} tokens, ${tokensPerSecond.toFixed(1)} tokens/s${statusSuffix}`);
  }
}

async function sendMessage(content) {
  // "New chat" replaces `messages`, so an aborted request updates only the discarded history.
  const history = messages;
  history.push({ role: "user", content });
  const promptElement = messageLog.appendChild(createParagraph("user", content));
  const responseElement = messageLog.appendChild(createParagraph("assistant", ""));
  const reply = { role: "assistant", content: "", reasoning_content: "" };

  abortController = new AbortController();
  promptInput.value = "";
  sendButton.textContent = "Stop";
  messageLog.scrollTop = messageLog.scrollHeight;
  showStatus("Processing the prompt…");

  let hasFailed = false;
  try {
    await streamCompletion(history, reply, responseElement);
  } catch (error) {
    hasFailed = error.name !== "AbortError";
    showStatus(hasFailed ? error.message : "", hasFailed);
  }

  if (hasFailed && !reply.content && !reply.reasoning_content) {
    // Restore the prompt to the input, so that the user can edit or resend it.
    history.pop();
    promptElement.remove();
    responseElement.remove();
    promptInput.value ||= content;
  } else {
    history.push(reply);
  }
  sendButton.textContent = "Send";
  abortController = null;
}

async function loadModelName() {
  try {
    const response = await fetchApi("v1/models");
    modelHeading.textContent = (await response.json()).data[0]?.id ?? "lowbit";
    showStatus("");
  } catch (error) {
    showStatus(error.message, true);
  }
}

promptForm.onsubmit = (event) => {
  event.preventDefault();
  const content = promptInput.value.trim();
  if (abortController) abortController.abort();
  else if (content) sendMessage(content);
};

promptInput.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!abortController) promptForm.requestSubmit();
};

clearButton.onclick = () => {
  abortController?.abort();
  messages = [];
  messageLog.replaceChildren();
  showStatus("");
  promptInput.focus();
};

apiKeyInput.onchange = loadModelName;
loadModelName();
