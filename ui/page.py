"""The page: a rail of chats, the two tabs, and a drawer of settings."""

from typing import Any

import gradio as gr
from fastapi import Depends, FastAPI

from vlm_ui.caption_tab import CaptionTab
from vlm_ui.chat_tab import ChatTab
from vlm_ui.client import ApiError, Client
from vlm_ui.events import listen, refuse_links, script
from vlm_ui.examples import EXAMPLES
from vlm_ui.render import fill
from vlm_ui.routes import STATIC
from vlm_ui.store import FILE_BYTES, Store


def mount_page(app: FastAPI, client: Client, store: Store) -> None:
    page = _build(client, store)
    page.state_session_capacity = 64  # Gradio holds on to each session's last inputs
    gr.mount_gradio_app(
        app,
        page,
        "/",
        app_kwargs={"dependencies": [Depends(refuse_links)]},
        theme=_theme(),
        head=fill("head.html"),
        favicon_path=str(STATIC / "icon.svg"),
        footer_links=[],
        max_file_size=FILE_BYTES,
        show_error=False,
        ssr_mode=False,
        mcp_server=False,
        enable_monitoring=False,
    )


def _build(client: Client, store: Store) -> gr.Blocks:
    async def status() -> tuple[str, str, gr.Timer]:
        model, problem = None, None
        try:
            model = await client.model()
        except ApiError as error:
            problem = error
        welcome = fill("welcome.html", model=model, problem=problem, examples=EXAMPLES)
        return (
            fill("status.html", model=model, problem=problem),
            welcome,
            gr.Timer(active=not model),
        )

    page = gr.Blocks(title="vlm", fill_width=True, analytics_enabled=False)
    with page:
        script("page", fill("frame.html"), "frame")
        with gr.Column(elem_id="rail"):
            gr.HTML(fill("rail.html"), elem_id="chats", apply_default_css=False, js_on_load=None)
            code = gr.Button("Copy as code", size="md", elem_classes="needs-chat")
            export = gr.Button("Export as JSON", size="md", elem_classes="needs-chat")
            badge = gr.HTML(elem_id="status", apply_default_css=False, js_on_load=None)
        with gr.Tabs(elem_id="tabs"):
            with gr.Tab("Chat", elem_id="chat"):
                chat = ChatTab(client, store)
            with gr.Tab("Caption", elem_id="caption", render_children=True):
                captions = CaptionTab(client, store)
        with gr.Column(elem_id="settings"):
            settings = _settings(page)
        chat.connect(settings, code, export)
        captions.connect(settings)
        timer = gr.Timer(2, active=False)
        listen([page.load, timer.tick], status, outputs=[badge, chat.welcome, timer])
    return page


def _settings(page: gr.Blocks) -> list[Any]:
    """In the order of `Settings`' fields."""
    gr.HTML(fill("settings.html"), apply_default_css=False, js_on_load=None)
    unset = "The model's default"
    controls: list[Any] = [
        gr.Textbox(label="System prompt", lines=3, placeholder="None"),
        gr.Textbox(
            label="Temperature",
            info="0 is the steadiest, and 1 varies.",
            placeholder=unset,
            max_lines=1,
        ),
        gr.Textbox(label="Longest answer, in tokens", placeholder="No limit", max_lines=1),
        gr.Radio(
            [("Auto", "auto"), ("Low", "low"), ("High", "high")],
            value="auto",
            label="Detail",
            info="High reads finer print. Low is faster.",
        ),
        gr.Textbox(label="Video frames a second", placeholder=unset, max_lines=1),
        gr.Checkbox(label="Listen to a video's sound"),
        gr.Textbox(
            label="JSON schema",
            info="Answers will match it. Say in your message what to fill in.",
            lines=4,
            max_lines=12,
            placeholder='{"type": "object", "properties": ...}',
            elem_id="schema",
        ),
    ]
    keep = "(...values) => localStorage.setItem('vlm.settings', JSON.stringify(values))"
    restore = (
        "(...values) => Object.assign(values, JSON.parse(localStorage['vlm.settings'] ?? '[]'))"
    )
    gr.on([control.change for control in controls], None, controls, js=keep)
    page.load(None, controls, controls, js=restore)
    return controls


def _theme() -> gr.themes.Base:
    # Gradio's copy of this font has no letters in its semibold weight.
    font = (gr.themes.LocalFont("IBM Plex Sans", weights=(400, 700)), "system-ui", "sans-serif")
    return gr.themes.Base(primary_hue="indigo", radius_size="lg", font=font).set(
        input_placeholder_color="*neutral_400",
        body_background_fill="white",
        body_background_fill_dark="*neutral_900",
        background_fill_secondary_dark="*neutral_950",
        body_text_color_subdued="*neutral_500",
        block_background_fill="transparent",
        block_background_fill_dark="transparent",
        block_border_width="0px",
        block_title_text_color="*body_text_color",
        block_title_text_color_dark="*body_text_color",
        input_border_width="1px",
        input_background_fill="white",
        input_background_fill_dark="*neutral_800",
        input_border_color_focus="*primary_400",
        input_border_color_focus_dark="*primary_400",
        button_primary_background_fill="*primary_600",
        button_large_text_size="*text_md",
    )
