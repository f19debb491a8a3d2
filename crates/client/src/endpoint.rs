//! A base URL, with the connections to it and the headers that every request carries.

use std::{net::IpAddr, time::Duration};

use reqwest::{
    Method, RequestBuilder, Response, Url,
    header::{HeaderMap, HeaderValue},
    redirect,
};
use serde::de::DeserializeOwned;

use crate::{Error, Result};

#[derive(Clone)]
pub(crate) struct Endpoint {
    http: reqwest::Client,
    url: Url,
    headers: HeaderMap,
}

impl Endpoint {
    pub fn new(url: &str) -> Result<Self> {
        let url = parse(url)?;
        // A redirect would carry the key to wherever it points.
        let mut builder =
            reqwest::Client::builder().connect_timeout(Duration::from_secs(10)).redirect(redirect::Policy::none());
        if is_loopback(url.as_str()) {
            builder = builder.no_proxy();
            if url.scheme() == "http" {
                // Reading the system's certificates takes longer than most calls do.
                builder = builder.tls_certs_only([]);
            }
        }
        Ok(Self { http: builder.build()?, url, headers: HeaderMap::new() })
    }

    /// Shares the connections, but none of the headers.
    pub fn without_headers(&self) -> Self {
        Self { headers: HeaderMap::new(), ..self.clone() }
    }

    pub fn with_header(mut self, name: &'static str, value: HeaderValue) -> Self {
        self.headers.insert(name, value);
        self
    }

    /// Each element of `path` stays one segment, whatever it contains.
    pub fn request(&self, method: Method, path: &[&str]) -> Result<RequestBuilder> {
        if let Some(segment) = path.iter().find(|segment| matches!(**segment, "" | "." | "..")) {
            return Err(Error::Argument(format!("{segment:?} is not an ID or a name")));
        }
        let mut url = self.url.clone();
        url.path_segments_mut().map_err(|()| not_a_url(self.url.as_str()))?.pop_if_empty().extend(path);
        Ok(self.http.request(method, url).headers(self.headers.clone()))
    }

    /// For a URL that authorises itself, and so gets none of the headers.
    pub fn put_signed(&self, url: &str) -> RequestBuilder {
        self.http.put(url)
    }
}

/// Whether `url` names this machine.
pub fn is_loopback(url: &str) -> bool {
    let url = parse(url).ok();
    url.as_ref().and_then(Url::host_str).is_some_and(|host| {
        host == "localhost" || host.trim_matches(['[', ']']).parse().is_ok_and(|address: IpAddr| address.is_loopback())
    })
}

fn parse(url: &str) -> Result<Url> {
    Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https")).ok_or_else(|| not_a_url(url))
}

fn not_a_url(url: &str) -> Error {
    Error::Argument(format!("{url:?} is not a server's URL; write it like http://127.0.0.1:8000"))
}

/// A header value that stays out of debug output. `what` names it in the error.
pub(crate) fn secret(value: &str, what: &str) -> Result<HeaderValue> {
    let mut value = HeaderValue::from_str(value)
        .map_err(|_| Error::Argument(format!("{what} contains a control character; copy it again")))?;
    value.set_sensitive(true);
    Ok(value)
}

/// Sends a request, and turns any status but success into an error.
pub(crate) async fn send(request: RequestBuilder) -> Result<Response> {
    let response = request.send().await?;
    if response.status().is_success() { Ok(response) } else { Err(Error::from_response(response).await) }
}

pub(crate) async fn decode<T: DeserializeOwned>(response: Response) -> Result<T> {
    Ok(serde_json::from_slice(&response.bytes().await?)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_stay_one_segment_below_the_base() {
        let endpoint = Endpoint::new("http://127.0.0.1:1/base/").unwrap();
        let request = endpoint.request(Method::GET, &["templates", "a/../b?c#d%2F"]).unwrap().build().unwrap();
        assert_eq!(request.url().as_str(), "http://127.0.0.1:1/base/templates/a%2F..%2Fb%3Fc%23d%252F");
        for name in ["", ".", ".."] {
            assert!(matches!(endpoint.request(Method::GET, &["templates", name]), Err(Error::Argument(_))));
        }
    }

    #[test]
    fn loopback_is_recognised() {
        for url in ["http://localhost:1", "http://127.9.0.1", "https://[::1]:1/"] {
            assert!(is_loopback(url), "{url}");
        }
        for url in ["http://localhost.example", "http://127.0.0.1@example.test", "http://192.0.2.1", "localhost:1"] {
            assert!(!is_loopback(url), "{url}");
        }
    }
}
