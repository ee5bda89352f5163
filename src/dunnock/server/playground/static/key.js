// The API key: asked for when the server wants one, and kept for this tab alone.

import { byId } from "./dom.js";

const ITEM = "dunnock-api-key";
let key = null;
let asking = null;

// A browser that blocks site data refuses the storage. The key then lasts until a reload.
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

export const keptKey = () => (key ??= withStorage((storage) => storage.getItem(ITEM)));

/** Whether one was given. Requests that are refused together share one question. */
export function askForKey() {
  const [dialog, input] = [byId("key-dialog"), byId("key")];
  return (asking ??= new Promise((resolve) => {
    byId("key-error").hidden = !keptKey();
    dialog.returnValue = input.value = "";
    dialog.onclose = () => {
      const isGiven = dialog.returnValue === "use";
      if (isGiven) {
        key = input.value.trim();
        withStorage((storage) => storage.setItem(ITEM, key));
      }
      asking = null;
      resolve(isGiven);
    };
    dialog.showModal();
  }));
}
