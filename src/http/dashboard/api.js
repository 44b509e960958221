// The query API. Paths are relative, so the dashboard also works behind a proxy's prefix.

import { queryString } from "./address.js";

const TOKEN = "rotwatch.token";

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;
export const setToken = (token) => sessionStorage.setItem(TOKEN, token.trim());

export async function get(path, parameters = {}) {
  const headers = hasToken() ? { Authorization: `Bearer ${sessionStorage.getItem(TOKEN)}` } : {};
  const request = { headers, signal: AbortSignal.timeout(30_000) };
  const response = await fetch(`v1/${path}?${queryString(parameters)}`, request).catch(() => {
    throw new Refusal(0, "rotwatch isn't answering");
  });
  const answer = await response.json().catch(() => ({}));
  if (!response.ok) throw new Refusal(response.status, answer.error ?? `the server answered ${response.status}`);
  return answer;
}
