"""Saves responses, and answers `GET` and `DELETE /v1/responses/ID`."""

from forecheck.server.errors import ApiError
from forecheck.server.parsing.body import Json
from forecheck.server.state.response_store import ResponseStore


def save(store: ResponseStore, input_items: object, response: Json) -> None:
    """Stores the output items separately too, so that those in use outlive the much larger responses."""
    for item in response["output"]:
        store.put(item["id"], item)
    store.put(response["id"], {"input": input_items, "response": response})


def retrieve(store: ResponseStore, key: str) -> Json:
    if not key.startswith("resp_") or (stored := store.get(key)) is None:
        raise ApiError(f"Response with id {key!r:.80} not found.", status=404, code="not_found")
    return dict(stored["response"])


def delete(store: ResponseStore, key: str) -> Json:
    for entry in [key, *(item["id"] for item in retrieve(store, key)["output"])]:
        store.remove(entry)
    return {"id": key, "object": "response.deleted", "deleted": True}
