// Express middleware that asks `weirgate serve` about each request. Copy it into your application.

import { setTimeout as sleep } from "node:timers/promises";

const LIMIT_HEADER = /^(retry-after|ratelimit|ratelimit-policy|x-ratelimit-\w+|weirgate-outage)$/;
const STATUS = { blocked: 403, unavailable: 503 };

/**
 * @param {object} [options]
 * @param {string} [options.url] where the server listens
 * @param {number} [options.timeout] milliseconds to wait for it
 * @param {boolean} [options.failOpen] whether requests pass while it does not answer
 * @param {(req: import("express").Request) => object | Promise<object>} [options.describe] further fields of the check
 * @param {(error: Error) => void} [options.onError] hears of each check and settlement that fails
 */
export function rateLimit({
  url = "http://127.0.0.1:8080",
  timeout = 1000,
  failOpen = false,
  describe = () => ({}),
  onError = (error) => console.error(`weirgate: ${error.message}`),
} = {}) {
  const base = new URL(url);

  // Gives nothing if the server does not answer.
  async function post(route, fields) {
    const body = JSON.stringify(fields);
    try {
      const headers = { "content-type": "application/json" };
      const signal = AbortSignal.timeout(timeout);
      const response = await fetch(new URL(route, base), { method: "POST", headers, body, signal });
      const text = await response.text();
      if (!response.ok) onError(new Error(`${route} answered ${response.status} ${text.trim()}`));
      return { response, text };
    } catch (error) {
      onError(new Error(`${route} did not answer: ${error.cause?.code ?? error.message}`, { cause: error }));
    }
  }

  // A permit settles once, so this is safe to send again. A check is not: it would be charged twice.
  async function settle(fields) {
    if (!(await post("/v1/settle", fields))) await post("/v1/settle", fields);
  }

  // Gives whether the request may go on. Otherwise it has been answered, or its client has left.
  async function admit(req, res) {
    // The client can leave during any wait below, so listen before the first.
    const gone = new AbortController();
    const closed = new Promise((resolve) => (req.socket.destroyed ? resolve() : res.once("close", resolve)));
    closed.then(() => gone.abort());

    // Not originalUrl: this is the path that Express routes by.
    const fields = { ip: req.ip, method: req.method, path: req.baseUrl + req.path, ...(await describe(req)) };
    if (gone.signal.aborted) return false;
    const { response, text } = (await post("/v1/check", fields)) ?? {};
    if (!response && failOpen) return true;
    // A client may be able to cause a refusal, so that never lets a request pass.
    if (!response?.ok) {
      res.sendStatus(!response || response.status === 503 ? 503 : 500);
      return false;
    }

    const decision = JSON.parse(text);
    for (const [name, value] of response.headers) {
      if (LIMIT_HEADER.test(name)) res.set(name, value);
    }
    if (!decision.allowed) {
      res.set("cache-control", "no-store").sendStatus(STATUS[decision.reason] ?? (decision.shed ? 503 : 429));
      return false;
    }

    // Until the handler runs, nothing has been used.
    let unused = Object.fromEntries(Object.keys(fields.costs ?? {}).map((unit) => [unit, 0]));
    if (decision.permit) {
      // "close" comes exactly once, also after a hang-up. statusCode is 200 until it is set, so ask if it was sent.
      const status = () => (res.headersSent ? res.statusCode : undefined);
      const used = () => unused ?? res.locals.used;
      closed.then(() => settle({ permit: decision.permit, status: status(), used: used() })).catch(onError);
    }
    if (decision.delay > 0) await sleep(decision.delay * 1000, null, { signal: gone.signal }).catch(() => {});
    if (gone.signal.aborted) return false;
    unused = undefined;
    return true;
  }

  return (req, res, next) => void admit(req, res).then((admitted) => admitted && next(), next);
}
