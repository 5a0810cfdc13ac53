// The browser's storage, which may be full or switched off.

export function read(key, area = "localStorage") {
  try {
    return window[area].getItem(key);
  } catch {
    return null;
  }
}

/** Returns whether it worked. A `text` of null removes the entry. */
export function write(key, text, area = "localStorage") {
  try {
    if (text === null) window[area].removeItem(key);
    else window[area].setItem(key, text);
    return true;
  } catch {
    return false;
  }
}

export function keys() {
  try {
    return Object.keys(localStorage);
  } catch {
    return [];
  }
}

/** The object that `text` holds, or null if it is damaged or in another format. */
export function parse(text, format) {
  try {
    const value = JSON.parse(text);
    return value.format === format ? value : null;
  } catch {
    return null;
  }
}
