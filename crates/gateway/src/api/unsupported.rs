//! Refusals of the E2B features that this server lacks. Running a sandbox without something that it asked for could
//! open a network, or lose data, unnoticed.

use aenv_api::sandbox::NewSandbox;

use crate::{
    error::{Error, Result},
    extract::RawBody,
    fields::is_empty,
};

pub const DRAINING: &str = "draining, since it is no cluster; `aenv stop` pauses its sandboxes";
const SECRETS: &str = "`secrets` on a sandbox; name them in the headers of `network.rules`";

pub fn refusal(feature: &str) -> Error {
    Error::invalid(format!("this server does not support {feature}")).with_code("not_supported")
}

pub async fn buildkit(_: RawBody) -> Error {
    refusal("BuildKit's protocol; use this release's own `aenv build`, which reads the Dockerfile itself")
}

pub fn check_sandbox(request: &NewSandbox) -> Result<()> {
    for (name, value) in &request.other {
        match name.as_str() {
            "iam" if !is_empty(value) => return Err(refusal("identity tokens; leave out `iam`")),
            "secrets" if !is_empty(value) => return Err(refusal(SECRETS)),
            _ => {}
        }
    }
    Ok(())
}
