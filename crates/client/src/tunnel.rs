//! Raw TCP connections to a guest's ports.

use aenv_api::network::TUNNEL_PROTOCOL;
use reqwest::{
    Method, StatusCode,
    header::{CONNECTION, UPGRADE},
};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::{Client, Error, Result};

impl Client {
    /// Connects to a port of a sandbox through the server. Each direction can be closed by itself.
    pub async fn tunnel(&self, id: &str, port: u16) -> Result<impl AsyncRead + AsyncWrite + use<>> {
        let request = self.endpoint.request(Method::GET, &["sandboxes", id, "ports", &port.to_string()])?;
        let response = request.header(CONNECTION, "upgrade").header(UPGRADE, TUNNEL_PROTOCOL).send().await?;
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            return Err(Error::from_response(response).await);
        }
        Ok(response.upgrade().await?)
    }
}
