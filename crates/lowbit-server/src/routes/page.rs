//! Serves the built-in chat page.

use axum::http::header;
use axum::response::{Html, IntoResponse};

const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; connect-src 'self'; \
    style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'";

pub async fn get_chat_page() -> impl IntoResponse {
    ([(header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY)], Html(include_str!("../page/chat.html")))
}

pub async fn get_chat_script() -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "text/javascript; charset=utf-8")], include_str!("../page/chat.js"))
}
