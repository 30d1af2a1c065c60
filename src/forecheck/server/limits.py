"""What one client may ask for. Each limit lies well above real use. The engine has those on schemas and tools."""

BODY_BYTES = 8 << 20
NESTING = 100
FIELDS = 256
# For each token of context. Real text has about 4.
PREDICTION_BYTES_PER_TOKEN = 64

CHOICES = 128
ANSWERS = 512  # prompts times choices
STOPS = 128
STOP_LENGTH = 256
TOP_LOGPROBS = 100
LOGPROBS = 2_000_000  # of all a request's answers and echoed prompts, with the top ones

QUEUE = 1024  # answers, running or waiting
STALL_SECONDS = 60.0  # to send the body, and to read any of the reply
STORE_BYTES = 64 << 20  # of responses and their items
COUNTED_BYTES = 2 << 20  # of a prompt that is only tokenised, and does not fit the context
