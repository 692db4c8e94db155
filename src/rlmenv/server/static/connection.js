// One session on the server's WebSocket, with one request in flight at a time.

const ADDRESS = new URL("ws", document.baseURI);
const TOO_LARGE = 1009;

export class TokenNeeded extends Error {}
export class SessionLost extends Error {}

export class Connection {
  #socket;
  #waiting = null;
  #reason = "";
  #hasEpisode = false;
  #onLost;

  /** `onLost(error)` is called if the session ends while no request is waiting. */
  static async open(token, onLost) {
    const protocols = token ? ["rlmenv", `bearer.${base64url(token)}`] : [];
    const socket = new WebSocket(ADDRESS.href.replace(/^http/, "ws"), protocols);
    const opened = await new Promise((resolve) => {
      socket.onopen = () => resolve(true);
      socket.onclose = () => resolve(false);
    });
    if (!opened) throw await whyRefused(token);
    return new Connection(socket, onLost);
  }

  constructor(socket, onLost) {
    this.#socket = socket;
    this.#onLost = onLost;
    socket.onmessage = (event) => this.#receive(JSON.parse(event.data));
    socket.onclose = (event) => this.#closed(event);
  }

  get isOpen() {
    return this.#socket.readyState === WebSocket.OPEN;
  }

  /** Resolves to `{observation, reward, done}`. */
  request(type, data) {
    if (!this.isOpen) return Promise.reject(this.#lost());
    return new Promise((resolve, reject) => {
      this.#waiting = { resolve, reject };
      this.#socket.send(JSON.stringify({ type, data }));
    });
  }

  /** Ends the session. A request that is still waiting never settles. */
  abandon() {
    this.#socket.onmessage = this.#socket.onclose = null;
    this.#socket.close();
  }

  #receive({ type, data }) {
    const waiting = this.#waiting;
    this.#waiting = null;
    this.#reason = type === "error" ? data.message : ""; // A server that ends a session says why just before.
    this.#hasEpisode ||= type !== "error";
    if (type === "error") waiting?.reject(new Error(data.message));
    else waiting?.resolve(data);
  }

  #closed(event) {
    if (event.code === TOO_LARGE) this.#reason = "The request was larger than the server accepts.";
    else if (!event.wasClean) this.#reason = "The connection to the server broke.";
    if (this.#waiting) this.#waiting.reject(this.#lost());
    else this.#onLost(this.#lost());
  }

  #lost() {
    const loss = this.#hasEpisode ? " The session has ended, and its variables are gone." : "";
    return new SessionLost((this.#reason || "The server closed the connection.") + loss);
  }
}

// A browser hides why a handshake failed, so ask the same address again over HTTP.
async function whyRefused(token) {
  const headers = token ? { Authorization: `Bearer ${asBytes(token)}` } : {};
  const response = await fetch(ADDRESS, { headers, cache: "no-store" }).catch(() => null);
  if (!response) return new Error("The server cannot be reached. Check that rlmenv serve is still running.");
  if (response.status === 401) return new TokenNeeded();
  return new Error(
    "The server refused the connection. It may be stopping, may not trust this page's address, " +
      "or may be behind a proxy that does not pass WebSockets.",
  );
}

const asBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));

const base64url = (text) => btoa(asBytes(text)).replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");
