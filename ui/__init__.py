"""The web chat: a Gradio page that is a client of the REST API. No name here is public."""
