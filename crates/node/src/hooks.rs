//! Lifecycle hooks: the calls to an operator's own HTTP service, the custom extension, as sandboxes start and stop.
//!
//! The protocol is AgentENV's. Each guest that was announced has two files in the home's tmpfs, named after its machine:
//! a mount of its network namespace, and the call that is due when it stops. So whichever server releases the machine
//! makes that call, even if another started it.

use std::{
    io,
    os::fd::{AsFd, AsRawFd},
    path::PathBuf,
    time::Duration,
};

use aenv_catalog::Sandbox as Record;
use aenv_net::Slot;
use http_body_util::{BodyExt, Limited};
use reqwest::Url;
use rustix::mount::{UnmountFlags, mount_bind, unmount};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tokio::sync::OnceCell;

use crate::{
    error::{Error, Result},
    home::Home,
    names,
};

/// The parameters are rewritten with every change to their sandbox's record.
const LONGEST_PARAMS: usize = 64 << 10;
const LONGEST_REPLY: usize = 1 << 20;
/// How many characters of the extension's refusal are passed on to the client.
const LONGEST_QUOTE: usize = 500;
/// The code of the error that a client gets when the extension refuses its request.
const REFUSED: &str = "extension_refused";
/// Their name among a record's extras.
const PARAMS: &str = "extension_params";

/// A sandbox's `customExtensionParams`, which only the extension interprets.
pub type ExtensionParams = Map<String, Value>;

/// Where the hooks are sent.
#[derive(Clone, Serialize, Deserialize)]
pub struct CustomExtension {
    url: String,
    timeout: Duration,
}

impl CustomExtension {
    pub fn new(url: &str, timeout: Duration) -> anyhow::Result<Self> {
        let is_base =
            |url: Url| matches!(url.scheme(), "http" | "https") && url.query().is_none() && url.fragment().is_none();
        anyhow::ensure!(Url::parse(url).is_ok_and(is_base), "give a URL with no query, such as http://127.0.0.1:9090");
        Ok(Self { url: url.trim().trim_end_matches('/').to_owned(), timeout })
    }
}

/// The URL may hold a password.
impl std::fmt::Debug for CustomExtension {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("CustomExtension").field("timeout", &self.timeout).finish_non_exhaustive()
    }
}

/// What the extension is told of a sandbox that is about to get a guest.
pub struct Announcement {
    extension: CustomExtension,
    sandbox_id: String,
    params: ExtensionParams,
    /// Whether it is a cold start, to whose kernel arguments the extension may add.
    pub is_fresh: bool,
}

#[derive(Serialize, Deserialize)]
struct DueStop {
    extension: CustomExtension,
    request: Value,
}

pub struct Hooks {
    extension: Option<CustomExtension>,
    directory: PathBuf,
    client: OnceCell<reqwest::Client>,
}

impl Hooks {
    pub fn new(home: &Home, extension: Option<CustomExtension>) -> Self {
        Self { extension, directory: home.run().join("hooks"), client: OnceCell::new() }
    }

    /// Refuses parameters that nothing would act on. They may stand for a firewall that the sandbox must not be without.
    pub fn check(&self, params: &ExtensionParams) -> Result<()> {
        if !params.is_empty() {
            self.require_extension()?;
        }
        check_length(params).map_err(Error::invalid)
    }

    fn require_extension(&self) -> Result<&CustomExtension> {
        let message = "customExtensionParams need a custom extension, and this server has none; ask its operator to set \
                       `custom_extension_url`";
        self.extension.as_ref().ok_or_else(|| Error::invalid(message).with_code("not_supported"))
    }

    /// None if there is no extension to tell.
    pub fn announcement(&self, record: &Record, is_fresh: bool) -> Result<Option<Announcement>> {
        let params = extension_params(record)?;
        self.check(&params)?;
        let announce = |extension| Announcement { extension, sandbox_id: record.id.clone(), params, is_fresh };
        Ok(self.extension.clone().map(announce))
    }

    /// Calls `start-fresh` or `start-resume`, and returns any kernel arguments that the former asks for.
    /// [`Self::stop`] must follow even if this fails, since the extension may have done a part of its work.
    pub async fn start(&self, announcement: &Announcement, machine: &str, slot: &Slot) -> Result<String> {
        let Announcement { extension, sandbox_id, params, is_fresh } = announcement;
        let mut request = json!({"sandboxId": sandbox_id, "sandboxInstanceId": aenv_api::id::uuid()});
        let due = json!(DueStop { extension: extension.clone(), request: request.clone() });
        fs_err::create_dir_all(&self.directory)?;
        fs_err::write(self.stop_path(machine), due.to_string())?;

        request["networkNamespacePath"] = self.mount_namespace(machine, slot)?.to_string_lossy().into();
        request["hostInteractionIp"] = slot.address().to_string().into();
        request["customExtensionParams"] = params.clone().into();
        if !is_fresh {
            self.call(extension, "start-resume", &request).await?;
            return Ok(String::new());
        }

        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Reply {
            extra_boot_args: Option<String>,
        }
        let hook = "start-fresh";
        let reply = self.call(extension, hook, &request).await?;
        if reply.is_empty() {
            return Ok(String::new());
        }
        let reply: Option<Reply> = serde_json::from_slice(&reply).map_err(|error| failure(hook, error))?;
        let arguments = reply.and_then(|reply| reply.extra_boot_args).unwrap_or_default();
        names::check_boot_arguments(&arguments).map_err(|error| failure(hook, error))?;
        Ok(arguments)
    }

    /// Gives the namespace a path that lasts through a restart of the server and a change of hypervisor.
    fn mount_namespace(&self, machine: &str, slot: &Slot) -> Result<PathBuf> {
        let path = self.namespace_path(machine);
        fs_err::File::create(&path)?;
        let descriptor = format!("/proc/self/fd/{}", slot.namespace().as_fd().as_raw_fd());
        mount_bind(descriptor, &path).map_err(io::Error::from)?;
        Ok(path)
    }

    /// Calls `stop`, if the machine was announced. A failure is only logged.
    pub async fn stop(&self, machine: &str) {
        let Ok(due) = std::fs::read(self.stop_path(machine)) else { return };
        if let Ok(DueStop { extension, request }) = serde_json::from_slice(&due)
            && let Err(error) = self.call(&extension, "stop", &request).await
        {
            tracing::warn!(sandbox = request["sandboxId"].as_str(), "{error}");
        }
        // The start may have failed before it made the mount.
        let _ = unmount(self.namespace_path(machine), UnmountFlags::DETACH);
        let _ = std::fs::remove_file(self.namespace_path(machine));
        let _ = std::fs::remove_file(self.stop_path(machine));
    }

    /// The machines whose stop is due. Some have nothing else left, or nothing else yet, if a server died during a call.
    pub fn announced(&self) -> Result<Vec<String>> {
        let entries = match fs_err::read_dir(&self.directory) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?.collect::<io::Result<Vec<_>>>()?,
        };
        let machine = |entry: fs_err::DirEntry| Some(entry.file_name().to_str()?.strip_suffix(".stop")?.to_owned());
        Ok(entries.into_iter().filter_map(machine).collect())
    }

    /// Has the extension apply a client's patch, and returns all the parameters that the sandbox is to have.
    pub async fn patch(&self, sandbox_id: &str, patch: ExtensionParams) -> Result<ExtensionParams> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Reply {
            custom_extension_params: Option<ExtensionParams>,
        }
        let hook = "patch-params";
        let request = json!({"sandboxId": sandbox_id, "patch": patch});
        let reply = self.call(self.require_extension()?, hook, &request).await?;
        let reply: Reply = serde_json::from_slice(&reply).map_err(|error| failure(hook, error))?;
        let params = reply.custom_extension_params.unwrap_or_default();
        check_length(&params).map_err(|error| failure(hook, error))?;
        Ok(params)
    }

    /// Returns the body of a successful reply.
    async fn call(&self, extension: &CustomExtension, hook: &str, request: &Value) -> Result<Vec<u8>> {
        let failed = |error: reqwest::Error| failure(hook, format!("{:#}", anyhow::Error::from(error.without_url())));
        let client = self.client.get_or_try_init(async || new_client()).await.map_err(failed)?;
        let url = format!("{}/sandbox-hook/{hook}", extension.url);
        let response = client.post(url).timeout(extension.timeout).json(request).send().await.map_err(failed)?;
        let status = response.status();
        let body = Limited::new(reqwest::Body::from(response), LONGEST_REPLY).collect().await;
        let body = body.map_err(|error| failure(hook, error))?.to_bytes();
        if status.is_success() {
            return Ok(body.into());
        }
        let answer = format!("it answered {status}: {:.LONGEST_QUOTE$}", String::from_utf8_lossy(&body).trim());
        if !matches!(status.as_u16(), 400 | 403 | 409 | 422) {
            return Err(failure(hook, answer));
        }
        let message = format!("the custom extension's {hook} hook refused the request; {answer}");
        Err(Error::invalid(message).with_code(REFUSED))
    }

    fn namespace_path(&self, machine: &str) -> PathBuf {
        self.directory.join(format!("{machine}.net"))
    }

    fn stop_path(&self, machine: &str) -> PathBuf {
        self.directory.join(format!("{machine}.stop"))
    }
}

/// It keeps no idle connections, since the extension closing one just as it is used would fail a start.
fn new_client() -> reqwest::Result<reqwest::Client> {
    reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none()).pool_max_idle_per_host(0).build()
}

fn failure(hook: &str, cause: impl std::fmt::Display) -> Error {
    let message = format!("the custom extension's {hook} hook failed ({cause}); try again, or see the extension's log");
    Error::unavailable(message).with_code("extension_failed")
}

pub fn is_refusal(error: &Error) -> bool {
    error.code == Some(REFUSED)
}

fn check_length(params: &ExtensionParams) -> Result<(), String> {
    let length = json!(params).to_string().len();
    if length > LONGEST_PARAMS {
        return Err(format!("customExtensionParams take {length} bytes as JSON; keep them to {LONGEST_PARAMS}"));
    }
    Ok(())
}

pub fn extension_params(record: &Record) -> Result<ExtensionParams> {
    Ok(record.extra(PARAMS)?.unwrap_or_default())
}

pub fn set_extension_params(record: &mut Record, params: &ExtensionParams) {
    record.set_extra(PARAMS, Some(params).filter(|params| !params.is_empty()));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_a_base_that_paths_can_be_added_to() {
        let base = |url| CustomExtension::new(url, Duration::ZERO).ok().map(|extension| extension.url);
        assert_eq!(base(" http://a.test:9/x/ ").as_deref(), Some("http://a.test:9/x"));
        for url in ["", "a.test:9090", "unix:///run/x", "http://a.test/?key=1", "http://a.test/#x"] {
            assert_eq!(base(url), None, "{url}");
        }
    }
}
