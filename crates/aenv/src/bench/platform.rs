//! What a benchmark ran on, without which its figures say little.

use aenv_vm::{Engine, Hypervisor};
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Platform {
    pub aenv_version: String,
    pub debug_build: bool,
    pub cpu: String,
    /// The logical CPUs that the benchmark may use.
    pub cores: usize,
    pub memory_mib: u64,
    /// Whether the host is a virtual machine itself.
    pub virtual_host: bool,
    pub kernel: String,
    /// Of the minute before. Other work flatters sandboxes, whose cgroups get them more CPU than the bare hypervisor.
    pub load_average: f64,
    /// Absent where no guest runs.
    pub guests: Option<Guests>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Guests {
    pub engine: Engine,
    pub engine_version: String,
    pub emulated: bool,
    /// How a sandbox's disk was seen to be served.
    pub disk_transport: Option<String>,
}

impl Platform {
    pub fn of_this_host() -> Self {
        let cpus = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let cpu_field = |name: &str| cpus.lines().find_map(|line| Some(line.strip_prefix(name)?.split_once(": ")?.1));
        let memory = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
        let load = std::fs::read_to_string("/proc/loadavg").unwrap_or_default();
        Self {
            aenv_version: env!("CARGO_PKG_VERSION").to_owned(),
            debug_build: cfg!(debug_assertions),
            cpu: cpu_field("model name").unwrap_or("unknown").to_owned(),
            cores: std::thread::available_parallelism().map_or(1, usize::from),
            memory_mib: aenv_vm::counter(&memory, "MemTotal:").unwrap_or_default() >> 10,
            virtual_host: cpu_field("flags").is_some_and(|flags| flags.split(' ').any(|flag| flag == "hypervisor")),
            kernel: rustix::system::uname().release().to_string_lossy().into_owned(),
            load_average: load.split(' ').next().and_then(|load| load.parse().ok()).unwrap_or_default(),
            guests: None,
        }
    }

    /// Each fact with its name.
    pub fn rows(&self) -> Vec<[String; 2]> {
        let yes_or_no = |fact: bool| if fact { "yes" } else { "no" }.to_owned();
        let build = if self.debug_build { "debug" } else { "release" };
        let mut rows = vec![
            ("aenv", format!("{}, {build} build", self.aenv_version)),
            ("CPU", self.cpu.clone()),
            ("Cores", self.cores.to_string()),
            ("Memory", format!("{} MiB", self.memory_mib)),
            ("Kernel", self.kernel.clone()),
            ("Load average before the run", format!("{:.2}", self.load_average)),
            ("Itself a virtual machine", yes_or_no(self.virtual_host)),
        ];
        if let Some(guests) = &self.guests {
            let caveat = if guests.emulated { ", which slows both sides and pulls ratios towards 1" } else { "" };
            rows.push(("Engine", format!("{} {}", guests.engine, guests.engine_version)));
            rows.push(("Guests emulated", yes_or_no(guests.emulated) + caveat));
            rows.push(("Disk transport", guests.disk_transport.as_deref().unwrap_or("not observed").to_owned()));
        }
        rows.into_iter().map(|(name, value)| [name.to_owned(), value]).collect()
    }
}

impl Guests {
    pub fn new(hypervisor: &Hypervisor, disk_transport: Option<&str>) -> Self {
        Self {
            engine: hypervisor.engine(),
            engine_version: hypervisor.version().to_owned(),
            emulated: hypervisor.engine() == Engine::Emulated,
            disk_transport: disk_transport.map(str::to_owned),
        }
    }
}
