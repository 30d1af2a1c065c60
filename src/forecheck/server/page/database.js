// Stores the chats' records by id in IndexedDB, which has room, and transactions that hold across tabs.

const STORE = "chats";
let opening = null;

export async function readAll() {
  const [ids, records] = await transact("readonly", (store) => [store.getAllKeys(), store.getAll()]);
  return ids.result.map((id, index) => [id, records.result[index]]);
}

export async function read(id) {
  return (await transact("readonly", (store) => store.get(id))).result;
}

/** Stores what `change` makes of the present record, unless that is null. Resolves to what `change` returned. */
export async function update(id, change) {
  let record = null;
  await transact("readwrite", (store) => {
    store.get(id).onsuccess = ({ target }) => {
      record = change(target.result);
      if (record) store.put(record, id);
    };
  }).catch(async (error) => {
    // After a full disk, Firefox gives the next transaction to tidying up, and would refuse a write in it.
    await transact("readwrite", () => {});
    throw error;
  });
  return record;
}

export async function remove(id) {
  const attempt = () => transact("readwrite", (store) => store.delete(id));
  // Even a deletion can need room, and Firefox lends it to the transaction after one that found none.
  await attempt().catch(attempt);
}

/** A channel that tells other tabs which record has changed, or null in a Firefox that blocks storage. */
export function openChannel(onId) {
  try {
    return Object.assign(new BroadcastChannel("forecheck"), { onmessage: ({ data }) => onId(data) });
  } catch {
    return null;
  }
}

/** Runs a transaction and waits for its commit, since a full disk shows only then. */
async function transact(mode, use) {
  const database = await (opening ??= open()).catch((error) => {
    opening = null;
    throw error;
  });
  const transaction = database.transaction(STORE, mode);
  const requests = use(transaction.objectStore(STORE));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(requests);
    transaction.onabort = () => reject(transaction.error);
  });
}

function open() {
  return new Promise((resolve, reject) => {
    // No version is named, so that a database that a later release has upgraded still opens. Records have versions.
    const request = indexedDB.open("forecheck");
    request.onupgradeneeded = () => request.result.createObjectStore(STORE);
    request.onerror = () => reject(request.error);
    request.onsuccess = ({ target: { result: database } }) => {
      // Clearing the site's data closes the connection, and a later release may ask for that.
      database.onclose = database.onversionchange = () => {
        database.close();
        opening = null;
      };
      resolve(database);
    };
  });
}
