//! Making a guest's programs trust the egress proxy's authority.
//!
//! It takes only the agent's calls for files and its variables, so it needs no program in the image, and works with every
//! agent. The authority is added to the system's bundle, and variables lead programs with a bundle of their own to that.

use std::{collections::BTreeSet, sync::Arc};

use aenv_api::{
    ACCESS_TOKEN_HEADER,
    agent::{FILES_PATH, process::Base64},
    service::{self, Mount, MountSource, Ownership, ServiceState, Workload},
};
use aenv_catalog::Sandbox as Record;
use aenv_egress::Roots;
use aenv_store::manifest::Manifest;
use http::{Method, Request, StatusCode, header::CONTENT_TYPE, request::Builder};

use crate::{
    error::{Error, Result},
    machine::{Link, agent, services},
    run::Run,
};

/// Debian's and Alpine's. It is made if the image lacks it.
const BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";
/// Where `update-ca-certificates` finds the authority again. It is written last, and so also says that all is done.
const ANCHOR: &str = "/usr/local/share/ca-certificates/aenv-egress.crt";
/// Other systems' bundles, each with where its own tools find authorities.
const OTHER_BUNDLES: [(&str, Option<&str>); 3] = [
    ("/etc/pki/tls/certs/ca-bundle.crt", Some("/etc/pki/ca-trust/source/anchors/aenv-egress.crt")),
    ("/etc/ssl/ca-bundle.pem", Some("/etc/pki/trust/anchors/aenv-egress.crt")),
    ("/etc/ssl/cert.pem", None),
];
/// Gives the variables to login shells, as the SDKs' commands are, where the agent has not been told of them.
const PROFILE: &str = "/etc/profile.d/aenv-egress.sh";
/// A container's own files cannot be reached before it runs, and may be read-only, so this is mounted in it.
const CONTAINER_BUNDLE: &str = "/etc/aenv-ca-bundle.crt";
const VARIABLES: [&str; 9] = [
    "AWS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "DENO_CERT",
    "GIT_SSL_CAINFO",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "NODE_EXTRA_CA_CERTS",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
];
const LONGEST_BUNDLE: usize = 4 << 20;

/// What one sandbox's guest must trust.
pub struct Trust {
    certificate: String,
    /// For a guest that has no bundle, whose programs would otherwise come to trust the authority alone.
    roots: Arc<Roots>,
    token: String,
    /// The sandbox's own values of [`VARIABLES`].
    chosen: Vec<String>,
}

impl Trust {
    pub(super) fn new(certificate: &str, roots: Arc<Roots>, record: &Record) -> Self {
        let chosen = VARIABLES.iter().filter_map(|name| record.env.get(*name).cloned()).collect();
        Self { certificate: certificate.to_owned(), roots, token: record.access_token.clone(), chosen }
    }

    /// Has the next greeting set the variables that neither the template nor the sandbox sets.
    pub(super) fn set_variables(&self, run: &mut Run) {
        let mut defaults = run.manifest().process_defaults();
        // These would reach the default service, whose files are not the guest's.
        if !has_containers(run.manifest()) {
            for name in VARIABLES {
                defaults.env.entry(name.to_owned()).or_insert_with(|| BUNDLE.to_owned());
            }
        }
        run.set_defaults(defaults);
    }

    /// Takes the place of [`Run::start_workload`], after the greeting.
    pub async fn start_workload(&self, run: &Run) -> Result<()> {
        let extension = run.manifest().extension();
        let Some(mut workload) = extension.workload else { return Ok(()) };
        self.mount_in_containers(&mut workload);
        run.while_alive(services::start(run.link(), &workload, extension.startup_timeout, |_| {})).await
    }

    fn mount_in_containers(&self, workload: &mut Workload) {
        for service in &mut workload.services {
            let Some(container) = &mut service.container else { continue };
            let contents = Base64([self.roots.as_pem(), &self.certificate].concat().into_bytes());
            let source = MountSource::File { contents, ownership: Ownership { uid: 0, gid: 0, mode: 0o444 } };
            container.mounts.push(Mount { target: CONTAINER_BUNDLE.to_owned(), read_only: true, source });
            for name in VARIABLES {
                service.defaults.env.entry(name.to_owned()).or_insert_with(|| CONTAINER_BUNDLE.to_owned());
            }
        }
    }

    /// Adds the authority to the files of a guest that has been greeted, unless they have it.
    pub async fn install(&self, run: &Run) -> Result<()> {
        let files = |service| Files { link: run.link(), token: &self.token, service };
        let install = async {
            if !has_containers(run.manifest()) {
                self.install_in_system(&files(None)).await?;
                return self.install_in_chosen(&files(None), run.manifest()).await;
            }
            for service in services::list(run.link(), &self.token).await? {
                if service.state == ServiceState::Running {
                    // It may be read-only, or have ended by now. If it was started with rules, it has the mounted bundle.
                    let _ = self.install_in_system(&files(Some(service.name))).await;
                }
            }
            Ok(())
        };
        run.while_alive(install).await.map_err(|error| error.context("cannot make the guest trust the egress proxy"))
    }

    async fn install_in_system(&self, files: &Files<'_>) -> Result<()> {
        let certificate = self.certificate.as_bytes();
        if files.read(ANCHOR).await?.is_some_and(|anchor| anchor == certificate) {
            return Ok(());
        }
        let mut system = self.add_to(files, BUNDLE).await?;
        let has_bundle = system.is_some();
        for (bundle, anchor) in OTHER_BUNDLES {
            let Some(found) = self.add_to(files, bundle).await? else { continue };
            system.get_or_insert(found);
            if let Some(anchor) = anchor {
                files.write(anchor, certificate).await?;
            }
        }
        if !has_bundle {
            files
                .write(BUNDLE, &system.unwrap_or_else(|| [self.roots.as_pem().as_bytes(), certificate].concat()))
                .await?;
        }
        let exports: String = VARIABLES.map(|name| format!("export {name}=\"${{{name}-{BUNDLE}}}\"\n")).concat();
        files.write(PROFILE, exports.as_bytes()).await?;
        files.write(ANCHOR, certificate).await
    }

    /// For the bundles that the template's or the sandbox's own variables name.
    async fn install_in_chosen(&self, files: &Files<'_>, manifest: &Manifest) -> Result<()> {
        let defaults = manifest.process_defaults();
        let chosen = VARIABLES.iter().filter_map(|name| defaults.env.get(*name)).chain(&self.chosen);
        for bundle in BTreeSet::from_iter(chosen.filter(|path| path.starts_with('/') && *path != BUNDLE)) {
            self.add_to(files, bundle).await?;
        }
        Ok(())
    }

    /// Returns what the bundle then holds, if it exists.
    async fn add_to(&self, files: &Files<'_>, bundle: &str) -> Result<Option<Vec<u8>>> {
        let Some(mut contents) = files.read(bundle).await? else { return Ok(None) };
        if !String::from_utf8_lossy(&contents).contains(&self.certificate) {
            contents.extend([b"\n", self.certificate.as_bytes()].concat());
            files.write(bundle, &contents).await?;
        }
        Ok(Some(contents))
    }
}

fn has_containers(manifest: &Manifest) -> bool {
    manifest.extension().workload.is_some_and(|workload| workload.services.iter().any(|it| it.container.is_some()))
}

/// The files of a guest, or of one of its services, as root sees them.
struct Files<'a> {
    link: &'a Link,
    token: &'a str,
    service: Option<String>,
}

impl Files<'_> {
    fn request(&self, method: Method, path: &str) -> Builder {
        let query =
            form_urlencoded::Serializer::new(String::new()).extend_pairs([("path", path), ("username", "0")]).finish();
        let request = Request::builder().method(method).uri(format!("{FILES_PATH}?{query}"));
        let request = request.header(ACCESS_TOKEN_HEADER, self.token);
        self.service.iter().fold(request, |request, name| request.header(service::HEADER, name))
    }

    /// Gives nothing for what is not a file.
    async fn read(&self, path: &str) -> Result<Option<Vec<u8>>> {
        match agent::exchange(self.link, self.request(Method::GET, path), Vec::new(), LONGEST_BUNDLE).await? {
            (StatusCode::OK, contents) => Ok(Some(contents.into())),
            (StatusCode::NOT_FOUND | StatusCode::BAD_REQUEST, _) => Ok(None),
            (status, body) => Err(refusal(path, status, &body)),
        }
    }

    async fn write(&self, path: &str, contents: &[u8]) -> Result<()> {
        let request = self.request(Method::POST, path).header(CONTENT_TYPE, "application/octet-stream");
        let (status, body) = agent::exchange(self.link, request, contents.to_vec(), LONGEST_BUNDLE).await?;
        if status.is_success() { Ok(()) } else { Err(refusal(path, status, &body)) }
    }
}

/// What the guest's own files make impossible is no failure of the server's.
fn refusal(path: &str, status: StatusCode, body: &[u8]) -> Error {
    let reply: serde_json::Value = serde_json::from_slice(body).unwrap_or_default();
    let cause = reply["message"].as_str().unwrap_or(status.as_str()).escape_debug().to_string();
    Error::invalid(format!("{cause:.500}; make {path} writable, or leave out `rules`"))
}
