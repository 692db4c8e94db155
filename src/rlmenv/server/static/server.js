// Reach the server over HTTP and WebSockets, and ask for its token whenever it wants one.

import { Connection } from "./connection.js";
import { askForToken } from "./dialogs.js";
import { parseJson } from "./json.js";

let token = ""; // In memory only, never in storage or in an address.

/** Resolves to the JSON that a route answers. With a `body`, the request is a POST. */
export async function callRoute(path, body) {
  const response = await signedFetch(path, body && { method: "POST", body: JSON.stringify(body) });
  const text = await response.text();
  if (response.ok) return parseJson(text);
  const detail = response.headers.get("content-type") === "application/json" && JSON.parse(text).detail;
  const message = typeof detail === "string" ? detail : `The server answered ${response.status} to /${path}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

/** Resolves to the environment's name in the task routes, once the server has let the page in. */
export const signIn = async () => (await callRoute("list_environments"))[0];

/**
 * Opens a session. `onLost(error)` is called if it ends while no request is waiting.
 * Call `signIn` first, because a browser hides why a WebSocket was refused, and HTTP says.
 */
export function connect(onLost) {
  const protocols = token ? ["rlmenv", `bearer.${base64url(token)}`] : [];
  const socket = new WebSocket(new URL("ws", document.baseURI).href.replace(/^http/, "ws"), protocols);
  return new Promise((resolve, reject) => {
    socket.onopen = () => resolve(new Connection(socket, onLost));
    socket.onclose = () =>
      reject(
        new Error(
          "The server refused the connection. It may be stopping, may not trust this page's address, " +
            "or may be behind a proxy that does not pass WebSockets.",
        ),
      );
  });
}

async function signedFetch(path, options) {
  for (;;) {
    // A proxy, such as a private Space's, may need the Authorization header for itself.
    const headers = { "Content-Type": "application/json", "X-RLMEnv-Token": asBytes(token) };
    const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(() => {
      throw new Error("The server cannot be reached. Check that rlmenv serve is still running.");
    });
    if (response.status !== 401) return response;
    token = await askForToken(token ? "That token was refused." : "It is the one given to rlmenv serve --token.");
    if (!token) throw Object.assign(new Error("This server runs nothing without its token."), { status: 401 });
  }
}

const asBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));

const base64url = (text) => btoa(asBytes(text)).replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");
