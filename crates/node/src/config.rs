//! What a node is told when it opens.

use std::{path::PathBuf, time::Duration};

use aenv_block::Transport;
use aenv_image::AllowedRegistries;
use aenv_vm::Engine;
use serde::{Deserialize, Serialize};

use crate::{
    capacity::Limits,
    cluster_lease::Membership,
    cluster_tuning::ClusterTuning,
    home::Home,
    hooks::CustomExtension,
    host_tuning::HostTuning,
    template::{BuildLimits, RegistryTuning},
    vault::SecretsKey,
};

#[derive(Clone, Serialize, Deserialize)]
pub struct Config {
    pub engine: Engine,
    /// The hypervisor's binary.
    pub hypervisor: PathBuf,
    /// Replaces the kernel from `aenv setup`.
    pub kernel: Option<PathBuf>,
    pub pool_size: usize,
    /// What every sandbox may reach.
    #[serde(skip)]
    pub endpoints: Vec<aenv_net::Endpoint>,
    #[serde(skip)]
    pub build_limits: BuildLimits,
    #[serde(skip)]
    pub registries: AllowedRegistries,
    /// Stands in for Docker Hub.
    #[serde(skip)]
    pub mirror: Option<String>,
    #[serde(skip)]
    pub limits: Limits,
    /// Absent for a single server, whose catalog is in its home.
    pub cluster: Option<Membership>,
    /// A directory, or `s3://bucket/prefix`.
    pub store: String,
    pub cache_size: u64,
    pub disk_transport: Transport,
    /// Leaves the block server's settings and the store as they are, for a node that only stops things.
    #[serde(skip)]
    pub stopping: bool,
    /// The `aenv` binary, for the roles that are processes of their own.
    #[serde(skip)]
    pub program: PathBuf,
    /// The guest agent's binary.
    #[serde(skip)]
    pub agent: &'static [u8],
}

impl Config {
    /// What the server that last used an active home ran with.
    pub fn last_used(home: &Home) -> Option<Self> {
        serde_json::from_slice(&std::fs::read(home.run().join("config.json")).ok()?).ok()
    }

    pub(crate) fn record_in(&self, home: &Home) -> anyhow::Result<()> {
        Ok(fs_err::write(home.run().join("config.json"), serde_json::to_vec(self)?)?)
    }
}

/// Settings that have a default. More may be added, so start from [`Tuning::default`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Tuning {
    /// How long a guest's agent may be silent before it counts as unresponsive.
    pub agent_timeout: Duration,
    /// The most machines of one kind that the pool keeps ready, unless [`Config::pool_size`] is more.
    pub pool_limit: usize,
    /// How many starts earn a template or an image saved memory of its own. With 0, it gets that as it is made.
    pub warm_after: u32,
    /// Whether a sandbox runs its image's entrypoint when its request does not say.
    pub run_entrypoint: bool,
    /// Whether a sandbox is paused at its deadline, and not deleted, when its request does not say.
    pub pauses_on_timeout: bool,
    /// The service that lifecycle hooks are sent to.
    pub custom_extension: Option<CustomExtension>,
    /// How long a sandbox's cause of end and its record are kept, and one that failed can be restored.
    pub ended_retention: Duration,
    /// How long a snapshot without a name is kept after it was taken or last started, if not for good.
    pub snapshot_retention: Option<Duration>,
    /// How long usage and the audit log are kept.
    pub history_retention: Duration,
    /// What secrets are encrypted with. A single server makes its own.
    pub secrets_key: Option<SecretsKey>,
    pub registries: RegistryTuning,
    pub cluster: ClusterTuning,
    pub host: HostTuning,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            agent_timeout: Duration::from_secs(120),
            pool_limit: 64,
            warm_after: 64,
            run_entrypoint: false,
            pauses_on_timeout: false,
            custom_extension: None,
            ended_retention: Duration::from_secs(24 * 3600),
            snapshot_retention: None,
            history_retention: Duration::from_secs(90 * 24 * 3600),
            secrets_key: None,
            registries: RegistryTuning::default(),
            cluster: ClusterTuning::default(),
            host: HostTuning::default(),
        }
    }
}
