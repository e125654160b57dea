//! Access control: the `Host` and `Origin` checks, and API key authentication.

use std::net::IpAddr;

use axum::extract::Request;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderName, StatusCode, header};
use constant_time_eq::constant_time_eq;

use crate::config::ServerConfig;
use crate::error::ApiError;

/// The paths that need no API key, because they reveal nothing about the models or their use.
const PUBLIC_PATHS: [&str; 3] = ["/", "/chat.js", "/health"];
/// The header in which Anthropic's clients send their key.
const API_KEY_HEADER: HeaderName = HeaderName::from_static("x-api-key");

/// Returns an error unless `config` permits `request`.
pub fn authorize_request(config: &ServerConfig, request: &Request) -> Result<(), ApiError> {
    let host = get_header(request.headers(), header::HOST).unwrap_or_default();
    check_host(config, host)?;
    if let Some(origin) = get_header(request.headers(), header::ORIGIN) {
        check_origin(config, origin, host)?;
    }

    if !PUBLIC_PATHS.contains(&request.uri().path()) {
        find_api_key_index(config, request.headers())?;
    }
    Ok(())
}

/// Prevents DNS rebinding, in which a web page reaches a loopback server by resolving its own domain to it.
fn check_host(config: &ServerConfig, host: &str) -> Result<(), ApiError> {
    let host_name = parse_host_name(host);
    let is_loopback_host =
        host_name == "localhost" || host_name.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback());

    if config.address.is_loopback() && !is_loopback_host && !is_allowed_host(config, host) {
        let message = "the Host header is neither a loopback address nor one of the server's allowed hosts";
        return Err(ApiError::new(StatusCode::FORBIDDEN, message));
    }
    Ok(())
}

/// Rejects cross-origin requests from browsers.
fn check_origin(config: &ServerConfig, origin: &str, host: &str) -> Result<(), ApiError> {
    let authority = origin.split_once("://").map_or("", |(_, authority)| authority);
    let is_permitted = authority.eq_ignore_ascii_case(host) || is_allowed_host(config, authority);

    if authority.is_empty() || !is_permitted {
        let message = "the Origin header matches neither the Host header nor one of the server's allowed hosts";
        return Err(ApiError::new(StatusCode::FORBIDDEN, message));
    }
    Ok(())
}

/// Returns the index of the API key in `headers`, or `None` if the server has no keys.
pub fn find_api_key_index(config: &ServerConfig, headers: &HeaderMap) -> Result<Option<usize>, ApiError> {
    if config.api_keys.is_empty() {
        return Ok(None);
    }
    let credentials = get_header(headers, header::AUTHORIZATION).and_then(|value| value.split_once(' '));
    let bearer_token = credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token);

    let find_index =
        |token: &str| config.api_keys.iter().position(|key| constant_time_eq(token.as_bytes(), key.as_bytes()));
    let index = bearer_token.into_iter().chain(get_header(headers, API_KEY_HEADER)).find_map(find_index);
    index.map(Some).ok_or_else(|| {
        ApiError::new(StatusCode::UNAUTHORIZED, "the API key is missing or incorrect").with_code("invalid_api_key")
    })
}

fn is_allowed_host(config: &ServerConfig, authority: &str) -> bool {
    let host_name = parse_host_name(authority);
    config.allowed_hosts.iter().any(|allowed_host| allowed_host.eq_ignore_ascii_case(&host_name))
}

/// Returns the lowercase host of `authority` without its port, or an empty string if it is malformed.
fn parse_host_name(authority: &str) -> String {
    authority.parse::<Authority>().map(|authority| authority.host().to_lowercase()).unwrap_or_default()
}

/// Returns the value of the header `name`. A value that is not ASCII becomes an empty string, which no check accepts.
fn get_header(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}
