// Calls to the coordinator, and the key that a sign-in link brings.

const KEY = "lockstep-key";

// The coordinator answered, but with an error.
export class HttpError extends Error {
  constructor(status, reason) {
    super(reason);
    this.status = status;
  }
}

// Moves the key from the address bar to local storage, so that copying the address does not share it.
export function takeKeyFromLink() {
  const key = /^#key=([\w-]+)$/.exec(location.hash)?.[1];
  if (key) {
    localStorage.setItem(KEY, key);
    history.replaceState(null, "", location.pathname);
  }
}

export function signOut() {
  localStorage.removeItem(KEY);
}

export async function isSignedIn(options) {
  if (!localStorage.getItem(KEY)) return false;
  return call("signed-in", options).then(
    () => true,
    (error) => (error.status === 401 ? false : Promise.reject(error)),
  );
}

export async function call(path, options = {}) {
  const key = localStorage.getItem(KEY);
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { headers, ...options });
  if (!response.ok) throw new HttpError(response.status, (await response.text()).trim());
  return response;
}

export async function json(path, options) {
  return (await call(path, options)).json();
}
