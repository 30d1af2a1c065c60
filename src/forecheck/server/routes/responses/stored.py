"""`GET` and `DELETE /v1/responses/ID`, and what they find."""

from forecheck.server.body import Json
from forecheck.server.errors import ApiError
from forecheck.server.store import Store


def keep(store: Store, whole_input: object, response: Json) -> None:
    """Items are kept apart, so that those in use outlive the responses, each of which holds a whole conversation."""
    for item in response["output"]:
        store.put(item["id"], item)
    store.put(response["id"], {"input": whole_input, "response": response})


def retrieve(store: Store, key: str) -> Json:
    if not key.startswith("resp_") or (stored := store.get(key)) is None:
        raise ApiError(f"Response with id {key!r:.80} not found.", status=404, code="not_found")
    return dict(stored["response"])


def delete(store: Store, key: str) -> Json:
    for entry in [key, *(item["id"] for item in retrieve(store, key)["output"])]:
        store.remove(entry)
    return {"id": key, "object": "response.deleted", "deleted": True}
