//! The server's listen address and access policy.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use lowbit_formats::{Error, Result};

/// The timeout for receiving a request's headers, for receiving its body, and for each blocked write of a response.
pub const CLIENT_TIMEOUT: Duration = Duration::from_secs(30);

const DEFAULT_PORT: u16 = 8080;

/// The address that a server listens on, and the clients that it accepts.
#[derive(Clone, Debug)]
pub struct ServerConfig {
    /// The IP address to listen on. A non-loopback address requires `api_keys` or `allows_unauthenticated`.
    pub address: IpAddr,
    /// The TCP port. With 0, the operating system assigns one.
    pub port: u16,
    /// The keys of which a client must send one. Each has its own prefix cache, and only the first can read `/metrics`.
    pub api_keys: Vec<String>,
    /// Whether to serve a non-loopback address without an API key.
    pub allows_unauthenticated: bool,
    /// Additional host names to accept in the `Host` and `Origin` headers, such as that of a reverse proxy.
    pub allowed_hosts: Vec<String>,
}

impl Default for ServerConfig {
    fn default() -> Self {
        Self {
            address: Ipv4Addr::LOCALHOST.into(),
            port: DEFAULT_PORT,
            api_keys: Vec::new(),
            allows_unauthenticated: false,
            allowed_hosts: Vec::new(),
        }
    }
}

impl ServerConfig {
    /// Returns whether `address` requires an API key and none is set. [`Server::bind`](crate::Server::bind) then fails.
    pub fn is_missing_api_key(&self) -> bool {
        !self.address.is_loopback() && self.api_keys.is_empty() && !self.allows_unauthenticated
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let is_valid_key = |key: &String| !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic());
        if !self.api_keys.iter().all(is_valid_key) {
            return Err(Error::Input("an API key must be non-empty printable ASCII without spaces".into()));
        }
        if self.is_missing_api_key() {
            let address = self.address;
            let message = format!("{address} is not a loopback address; set api_keys or allows_unauthenticated");
            return Err(Error::Input(message));
        }
        Ok(())
    }
}
