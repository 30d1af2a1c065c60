"""The routes that the chat page needs. Its HTML, CSS and JavaScript are in `server/page/`."""
