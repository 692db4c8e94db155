// One session on the server's WebSocket, with one request in flight at a time.

import { parseJson } from "./json.js";

const TOO_LARGE = 1009;

export class SessionLost extends Error {}

export class Connection {
  #socket;
  #waiting = null;
  #reason = "";
  #hasEpisode = false;
  #onLost;

  constructor(socket, onLost) {
    this.#socket = socket;
    this.#onLost = onLost;
    socket.onmessage = (event) => this.#receive(parseJson(event.data));
    socket.onclose = (event) => this.#closed(event);
  }

  get isOpen() {
    return this.#socket.readyState === WebSocket.OPEN;
  }

  /** Resolves to the reply's data. The error for an invalid request has `errors`, each with a `loc` and a `msg`. */
  request(type, data) {
    if (!this.isOpen) return Promise.reject(this.#lost());
    return new Promise((resolve, reject) => {
      this.#waiting = { resolve, reject };
      this.#socket.send(JSON.stringify({ type, data }));
    });
  }

  /** Ends the session, and with it any request that is still waiting. */
  abandon() {
    this.#socket.onmessage = this.#socket.onclose = null;
    this.#socket.close();
    this.#waiting?.reject(new SessionLost("The step was stopped."));
  }

  #receive({ type, data }) {
    const waiting = this.#waiting;
    this.#waiting = null;
    this.#reason = type === "error" ? data.message : ""; // A server that ends a session says why just before.
    this.#hasEpisode ||= type !== "error";
    if (type === "error") waiting?.reject(Object.assign(new Error(data.message), { errors: data.errors }));
    else waiting?.resolve(data);
  }

  #closed(event) {
    if (event.code === TOO_LARGE) this.#reason = "The request was larger than the server accepts.";
    else if (!event.wasClean) this.#reason = "The connection to the server broke.";
    if (this.#waiting) this.#waiting.reject(this.#lost());
    else this.#onLost(this.#lost());
  }

  #lost() {
    const loss = this.#hasEpisode ? " The session has ended, and its episode with it. Restart to begin another." : "";
    return new SessionLost((this.#reason || "The server closed the connection.") + loss);
  }
}
