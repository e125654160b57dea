//! URL parsing, redirect resolution and origin comparison.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::http::Uri;

use super::error::{DownloadError, DownloadResult};

/// Every ASCII character except RFC 3986's unreserved ones.
const ESCAPED_CHARACTERS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

pub(super) fn encode_segment(segment: &str) -> String {
    utf8_percent_encode(segment, ESCAPED_CHARACTERS).to_string()
}

/// Parses an absolute HTTP or HTTPS URL.
pub(super) fn parse_url(url: &str) -> DownloadResult<Uri> {
    match url.parse::<Uri>() {
        Ok(url) if matches!(url.scheme_str(), Some("http" | "https")) && url.host().is_some() => Ok(url),
        _ => Err(DownloadError::InvalidUrl),
    }
}

/// Resolves a `Location` header, which may be absolute or relative, against the request's URL `base`.
pub(super) fn resolve_location(base: &Uri, location: &str) -> DownloadResult<Uri> {
    let scheme = base.scheme_str().ok_or(DownloadError::InvalidUrl)?;
    let authority = base.authority().ok_or(DownloadError::InvalidUrl)?;
    let has_scheme = location.split(['/', '?', '#']).next().is_some_and(|segment| segment.contains(':'));

    parse_url(&if has_scheme {
        location.to_owned()
    } else if location.starts_with("//") {
        format!("{scheme}:{location}")
    } else if location.starts_with('/') {
        format!("{scheme}://{authority}{location}")
    } else if location.starts_with('?') {
        format!("{scheme}://{authority}{}{location}", base.path())
    } else {
        let mut directory = remove_last_segment(base.path());
        let mut relative_path = location.trim_start_matches("./");
        while let Some(remainder) = relative_path.strip_prefix("../") {
            directory = remove_last_segment(directory);
            relative_path = remainder;
        }
        format!("{scheme}://{authority}{directory}/{relative_path}")
    })
}

fn remove_last_segment(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(parent, _)| parent)
}

/// Whether two URLs have the same scheme, host and port.
pub(super) fn is_same_origin(first: &Uri, second: &Uri) -> bool {
    let get_host = |url: &Uri| url.host().map(str::to_ascii_lowercase);
    let get_port = |url: &Uri| url.port_u16().unwrap_or(if url.scheme_str() == Some("https") { 443 } else { 80 });
    first.scheme() == second.scheme() && get_host(first) == get_host(second) && get_port(first) == get_port(second)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn locations_resolve_against_the_request_url() {
        let base = parse_url("https://hub.invalid/a/b/c?query").unwrap();
        for (location, expected) in [
            ("http://cdn.invalid/x?y=1", "http://cdn.invalid/x?y=1"),
            ("//cdn.invalid/x", "https://cdn.invalid/x"),
            ("/x?next=http://y", "https://hub.invalid/x?next=http://y"),
            ("?y", "https://hub.invalid/a/b/c?y"),
            ("./x", "https://hub.invalid/a/b/x"),
            ("../x", "https://hub.invalid/a/x"),
        ] {
            assert_eq!(resolve_location(&base, location).unwrap(), expected);
        }
        assert!(resolve_location(&base, "ftp://hub.invalid/x").is_err());
    }

    #[test]
    fn origin_includes_scheme_host_and_port() {
        let endpoint = parse_url("https://hub.invalid").unwrap();
        for (url, expected) in [
            ("https://HUB.invalid:443/x", true),
            ("http://hub.invalid:443/x", false),
            ("https://hub.invalid:444/x", false),
            ("https://cdn.hub.invalid/x", false),
            ("https://hub.invalid@cdn.invalid/x", false),
        ] {
            assert_eq!(is_same_origin(&endpoint, &parse_url(url).unwrap()), expected, "{url}");
        }
    }
}
