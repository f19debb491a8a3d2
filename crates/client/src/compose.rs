//! Compose projects, and a sandbox's services.

use std::collections::BTreeMap;

use aenv_api::{
    compose::{ComposeBuild, ComposeEvent, ComposeProject, ComposeSandbox},
    image::StartedSandbox,
    service::ServiceInfo,
    template::{RegistryCredentials, Template},
};
use aenv_compose::{Build, ImageSource, Loaded, Secret};
use reqwest::Method;

use crate::{
    Client, Error, Result,
    dockerfile::{Files, Inputs, Options},
    endpoint::{decode, send},
    lines::Lines,
};

impl Client {
    /// Reads the project's Dockerfiles, and sends the files that they copy and that its services bind. Nothing is sent
    /// unless all can be read. `login` gives the credentials for an image, and `notify` gets what its user should know.
    pub async fn prepare_project(
        &self,
        loaded: &Loaded,
        login: impl Fn(&str) -> Option<RegistryCredentials>,
        mut notify: impl FnMut(String),
    ) -> Result<ComposeProject> {
        let mut request = ComposeProject::default();
        request.compose.clone_from(&loaded.text);
        let mut uploads = BTreeMap::new();
        for (service, source) in &loaded.project.images {
            match source {
                ImageSource::Registry { name, .. } => {
                    request.credentials.extend(login(name).map(|it| (name.clone(), it)))
                }
                ImageSource::Build(build) => {
                    let prepared = async { self.prepare_build(&build.dockerfile, &inputs(build)?, &login).await };
                    let mut prepared = prepared.await.map_err(|error| of_service(service, error))?;
                    prepared.notices.iter().for_each(|notice| notify(format!("service {service}: {notice}")));
                    prepared.plan.force = build.no_cache;
                    uploads.extend(prepared.files);
                    request.builds.insert(service.clone(), prepared.plan);
                }
                _ => {}
            }
        }
        if !loaded.project.binds.is_empty() {
            let files = Files::of_paths(&loaded.project.binds)?;
            request.files_hash = Some(files.hash().to_owned());
            uploads.insert(files.hash().to_owned(), files);
        }
        for files in uploads.values() {
            self.send_files(files, drop).await?;
        }
        Ok(request)
    }

    /// Returns the template, if the request names one. `log` gets each line of the work's log.
    pub async fn build_project(&self, request: &ComposeBuild, mut log: impl FnMut(&str)) -> Result<Option<Template>> {
        let response = send(self.endpoint.request(Method::POST, &["compose", "build"])?.json(request)).await?;
        let mut events = Lines::new(response);
        loop {
            match events.next("the project was built").await? {
                ComposeEvent::Log { message } => log(&message),
                ComposeEvent::Done { template } => return Ok(template.map(|template| *template)),
                ComposeEvent::Failed { error } => {
                    return Err(Error::Status { status: error.code, message: error.message });
                }
                _ => {}
            }
        }
    }

    /// Returns once every service is healthy.
    pub async fn create_project(&self, request: &ComposeSandbox) -> Result<StartedSandbox> {
        self.long(&["sandboxes-compose"], request).await
    }

    /// A running sandbox's Compose services, or its entrypoint.
    pub async fn services(&self, id: &str) -> Result<Vec<ServiceInfo>> {
        decode(send(self.read(&["sandboxes", id, "services"])?).await?).await
    }

    /// Returns once the service has ended.
    pub async fn stop_service(&self, id: &str, name: &str) -> Result<ServiceInfo> {
        self.long(&["sandboxes", id, "services", name, "stop"], &()).await
    }
}

fn inputs(build: &Build) -> Result<Inputs> {
    let mut secrets = BTreeMap::new();
    for (id, secret) in &build.secrets {
        let value = match secret {
            Secret::File(path) => fs_err::read(path)?,
            Secret::Variable(name) => {
                let unset = || Error::Argument(format!("the secret {id} is the variable {name}, which is not set"));
                std::env::var_os(name).ok_or_else(unset)?.into_encoded_bytes()
            }
        };
        secrets.insert(id.clone(), value);
    }
    let options = Options {
        context: Some(build.context.clone()),
        arguments: build.arguments.clone(),
        target: build.target.clone(),
    };
    Ok(Inputs { options, inline: build.inline.clone(), secrets, base: None })
}

/// A failure to reach the server is no service's, and stays as it is so that it can be tried again.
fn of_service(service: &str, error: Error) -> Error {
    if error.is_transient() { error } else { Error::Argument(format!("service {service}: {error}")) }
}
