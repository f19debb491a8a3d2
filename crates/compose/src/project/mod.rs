//! From a self-contained tree to a checked project, and from that and its images to a workload.
//!
//! Each module takes the keys that it knows out of a service's fields, and a key that none takes is refused.
//! What involves several services (their order, addresses, ports and images) is settled once all have been read.

mod addresses;
mod command;
mod definitions;
mod dependencies;
pub mod fields;
mod images;
mod limits;
mod mounts;
mod networking;
mod ports;
mod process;
mod security;
mod service;
mod subnet;
pub mod values;
mod workload;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use aenv_api::service::{MountSource, Network};

use self::{definitions::Definitions, service::Settings};
pub use self::{
    images::{Build, ImageSource, Secret},
    workload::ServiceImage,
};
use crate::{
    document::Node,
    error::{Locate, Result, fail},
};

const MAX_SERVICES: usize = 24;

type Services = BTreeMap<String, Settings>;

/// A project in which everything has been checked that does not depend on its images' configurations.
#[derive(Clone, PartialEq)]
#[non_exhaustive]
pub struct Project {
    pub name: String,
    /// By service.
    pub images: BTreeMap<String, ImageSource>,
    /// The client's files and directories that services mount. Some may not exist.
    pub binds: BTreeSet<PathBuf>,
    /// What the user may not have expected, such as that a variable is not set.
    pub notices: Vec<String>,
    services: Services,
    /// Each service comes after those that it depends on.
    order: Vec<String>,
    networks: Vec<Network>,
    default_service: Option<String>,
}

/// Shows no setting, since the variables and files of services may be secrets.
impl std::fmt::Debug for Project {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let mut fields = formatter.debug_struct("Project");
        fields.field("name", &self.name).field("services", &self.order).finish_non_exhaustive()
    }
}

impl Project {
    pub(crate) fn read(root: &Node, mut notices: Vec<String>) -> Result<Self> {
        let (name, mut definitions) = fields::read(root, |fields| {
            fields.ignore(&["version", "services"]);
            fields.refuse(&["models"], "a sandbox has no model runner; run the model's server as a service")?;
            Ok((fields.required("name", Node::text)?, Definitions::read(fields)?))
        })?;
        let mut services = read_services(root.get("services"), &mut definitions, &mut notices).under(&["services"])?;
        let order = dependencies::order(&mut services, &mut notices).under(&["services"])?;
        let networks = addresses::assign(name, &mut services, &definitions)?;
        networking::share_and_link(&mut services, &order);
        ports::publish(&mut services, &mut notices).under(&["services"])?;
        let mut project = Self {
            name: name.to_owned(),
            images: images::sources(name, &services),
            binds: BTreeSet::new(),
            notices,
            default_service: default_service(&services)?,
            services,
            order,
            networks,
        };
        project.binds = project.binds_by_service().map(|(_, source)| source.to_owned()).collect();
        Ok(project)
    }

    pub(crate) fn binds_by_service(&self) -> impl Iterator<Item = (&str, &Path)> {
        self.services.iter().flat_map(|(name, settings)| {
            settings.storage.mounts.values().filter_map(move |mount| match &mount.source {
                MountSource::Bind { path, .. } => Some((name.as_str(), Path::new(path))),
                _ => None,
            })
        })
    }

    /// The most CPUs that one service may use, rounded up (at least 1), and the MiB that all may use together with
    /// the guest's kernel (a service with no limit counts 512; at least 1024).
    pub fn size(&self) -> (u32, u32) {
        let containers = || self.services.values().map(|settings| &settings.container);
        let quota = containers().filter_map(|container| container.cpu_quota).max().unwrap_or(1);
        let memory = containers().map(|container| container.memory_limit.map_or(512, |bytes| bytes.div_ceil(1 << 20)));
        let narrow = |number: u64| u32::try_from(number).unwrap_or(u32::MAX);
        let memory: u64 = memory.sum();
        // Under Docker the kernel's own memory is the host's, so a service must be able to reach its limit here too.
        let kernel = 128 + memory / 32;
        (narrow(quota.div_ceil(limits::CPU_PERIOD)), narrow(memory + kernel).max(1024))
    }
}

fn read_services(node: &Node, definitions: &mut Definitions, notices: &mut Vec<String>) -> Result<Services> {
    let entries = node.entries()?;
    if entries.is_empty() {
        return fail("the project has no service to run; add one, or activate a profile");
    }
    if entries.len() > MAX_SERVICES {
        return fail(format!(
            "there are {} services, and at most {MAX_SERVICES} fit; split the project",
            entries.len()
        ));
    }
    let mut services = Services::new();
    for (name, node) in entries {
        let settings = Settings::read(name, node, definitions).under(&[name])?;
        notices.extend(settings.notices.iter().map(|notice| format!("services.{name}.{notice}")));
        services.insert(name.clone(), settings);
    }
    Ok(services)
}

fn default_service(services: &Services) -> Result<Option<String>> {
    let mut marked = services.iter().filter(|(_, settings)| settings.is_default).map(|(name, _)| name);
    match (marked.next(), marked.next()) {
        (Some(first), Some(second)) => {
            fail(format!("`{first}` is the default too; mark only one")).under(&["services", second, "x-default"])
        }
        (Some(only), None) => Ok(Some(only.clone())),
        (None, _) if services.len() == 1 => Ok(services.keys().next().cloned()),
        (None, _) => Ok(["main", "default"].into_iter().find(|name| services.contains_key(*name)).map(str::to_owned)),
    }
}
