//! Selects an HTTP proxy from the conventional environment variables.

use ureq::http::Uri;
use ureq::{Proxy, ProxyProtocol};

use super::error::{DownloadError, DownloadResult};

/// The proxy for the endpoint's scheme, and the hosts that do not use it.
#[derive(Clone)]
pub(super) struct ProxyConfig {
    /// The environment variable that sets the proxy.
    variable_name: &'static str,
    /// `None` if the variable's value is not an HTTP or HTTPS proxy URL.
    pub proxy: Option<Proxy>,
    /// The lowercase entries of `NO_PROXY`.
    no_proxy_patterns: Vec<String>,
}

impl ProxyConfig {
    /// Returns `None` if no proxy is set. As in curl, the variable of the scheme takes precedence over `ALL_PROXY`, and
    /// a lowercase name over an uppercase one.
    pub fn from_variables(endpoint: &str, get_variable: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let is_https = endpoint.to_ascii_lowercase().starts_with("https:");
        let scheme_names = if is_https { ["https_proxy", "HTTPS_PROXY"] } else { ["http_proxy", "HTTP_PROXY"] };
        let mut names = scheme_names.into_iter().chain(["all_proxy", "ALL_PROXY"]);
        let (variable_name, proxy_url) = names.find_map(|name| Some((name, get_variable(name)?)))?;

        let is_supported = |proxy: &Proxy| matches!(proxy.protocol(), ProxyProtocol::Http | ProxyProtocol::Https);
        let no_proxy = get_variable("no_proxy").or_else(|| get_variable("NO_PROXY")).unwrap_or_default();
        Some(Self {
            variable_name,
            proxy: Proxy::new(&proxy_url).ok().filter(is_supported),
            no_proxy_patterns: no_proxy.split(',').map(|pattern| pattern.trim().to_ascii_lowercase()).collect(),
        })
    }

    /// Returns whether a request for `url` uses the proxy. It fails if it would use an unsupported one.
    pub fn applies_to(&self, url: &Uri) -> DownloadResult<bool> {
        let host = url.host().unwrap_or_default().to_ascii_lowercase();
        if self.no_proxy_patterns.iter().any(|pattern| matches_host(pattern, &host)) {
            return Ok(false);
        }
        self.proxy.as_ref().map(|_| true).ok_or(DownloadError::UnsupportedProxy(self.variable_name))
    }
}

/// Whether the `NO_PROXY` entry `pattern` is `host`, a parent domain of it, or a prefix of it followed by `*`.
fn matches_host(pattern: &str, host: &str) -> bool {
    // A URL encloses an IPv6 address in brackets.
    let host = host.trim_matches(['[', ']']);
    if let Some(prefix) = pattern.strip_suffix('*') {
        return host.starts_with(prefix);
    }
    let domain = pattern.trim_start_matches(['*', '.']).trim_matches(['[', ']']);
    !domain.is_empty() && host.strip_suffix(domain).is_some_and(|prefix| prefix.is_empty() || prefix.ends_with('.'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scheme_variable_takes_precedence_over_all_proxy() {
        let get_variable = |name: &str| match name {
            "ALL_PROXY" => Some("socks5://socks.invalid".into()),
            "HTTPS_PROXY" => Some("http://proxy.invalid".into()),
            _ => None,
        };
        let https_config = ProxyConfig::from_variables("https://hub.invalid", get_variable).unwrap();
        assert_eq!(https_config.proxy.unwrap().host(), "proxy.invalid");

        let http_config = ProxyConfig::from_variables("http://hub.invalid", get_variable).unwrap();
        assert_eq!(http_config.variable_name, "ALL_PROXY");
        assert!(http_config.proxy.is_none());
    }

    #[test]
    fn no_proxy_patterns_match_hosts_and_subdomains() {
        for pattern in ["*", "cdn.hub.invalid", "hub.invalid", ".hub.invalid", "*.hub.invalid", "cdn.*"] {
            assert!(matches_host(pattern, "cdn.hub.invalid"), "{pattern}");
        }
        for pattern in ["", "ub.invalid", "cdn.hub", "other.invalid"] {
            assert!(!matches_host(pattern, "cdn.hub.invalid"), "{pattern}");
        }
        assert!(matches_host("::1", "[::1]"));
    }
}
