//! What is known of one service, and what that means for the start of the whole.

use std::cell::{Cell, RefCell};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use aenv_api::service::{self as wire, Condition, Container, Health, LineKind, Readiness, ServiceInfo, ServiceState};
use tokio::sync::Notify;
use tokio::task::JoinHandle;

use super::log::Log;
use crate::agent::{ContainerIdentity, Identity};
use crate::chroot::Root;
use crate::error::{Code, Error};
use crate::process::{Cgroup, Enclosure};

pub struct Service {
    pub spec: wire::Service,
    pub container: Option<Arc<Container>>,
    pub is_default: bool,
    pub log: RefCell<Log>,
    /// Its files. They outlast its processes, so that they can be copied out of a service that has stopped.
    pub root: RefCell<Option<Arc<Root>>>,
    /// Without them, its volumes would be unmounted from its files when its last process ended.
    pub namespaces: RefCell<Vec<OwnedFd>>,
    /// Present while its container runs.
    pub enclosure: RefCell<Option<Rc<Enclosure>>>,
    /// The mount points that were made for it among the image's files.
    pub mount_points: RefCell<Vec<PathBuf>>,
    /// What an entrypoint that has exited may have left running.
    pub daemons: RefCell<Option<Cgroup>>,
    pub checks: RefCell<Option<JoinHandle<()>>>,
    progress: RefCell<Progress>,
    stop: Cell<Option<Stop>>,
    changed: Rc<Notify>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stop {
    Gently,
    AtOnce,
}

#[derive(Default)]
pub struct Progress {
    pub state: ServiceState,
    pub health: Option<Health>,
    pub exit_code: Option<i32>,
    pub restarts: u32,
    /// Whether its present run has lasted long enough to count as a start.
    pub has_settled: bool,
    pub was_healthy: bool,
    /// Why it could not start, or how its latest health check failed.
    pub problem: Option<String>,
}

impl Service {
    pub fn new(mut spec: wire::Service, is_default: bool, changed: Rc<Notify>) -> Self {
        Self {
            container: spec.container.take().map(Arc::new),
            log: RefCell::new(Log::new(spec.name.clone())),
            spec,
            is_default,
            root: RefCell::default(),
            namespaces: RefCell::default(),
            enclosure: RefCell::default(),
            mount_points: RefCell::default(),
            daemons: RefCell::default(),
            checks: RefCell::default(),
            progress: RefCell::default(),
            stop: Cell::new(None),
            changed,
        }
    }

    pub fn update(&self, change: impl FnOnce(&mut Progress)) {
        change(&mut self.progress.borrow_mut());
        self.changed.notify_waiters();
    }

    /// Waits until `condition`, which may be about any service, gives a value.
    pub async fn until<T>(&self, condition: impl Fn() -> Option<T>) -> T {
        loop {
            match condition() {
                Some(value) => return value,
                None => self.changed.notified().await,
            }
        }
    }

    pub fn note(&self, kind: LineKind, text: impl Into<String>) {
        self.log.borrow_mut().add(kind, text.into());
    }

    pub fn info(&self) -> ServiceInfo {
        let progress = self.progress.borrow();
        let mut info = ServiceInfo::default();
        info.name.clone_from(&self.spec.name);
        info.is_default = self.is_default;
        info.state = progress.state;
        info.health = progress.health;
        info.exit_code = progress.exit_code;
        info.restarts = progress.restarts;
        info
    }

    /// The sandbox's own variables go over those of the default service, and do not reach the others.
    pub fn identity(&self, sandbox: &Identity) -> Identity {
        let mut defaults = self.spec.defaults.clone();
        if self.is_default {
            defaults.env.extend(sandbox.defaults.env.clone());
        }
        let container = self.container.as_ref().map(|container| ContainerIdentity {
            service: self.spec.name.clone(),
            hostname: container.hostname.clone(),
            groups: container.groups.clone(),
        });
        Identity { defaults, root: self.root.borrow().clone(), container, ..sandbox.clone() }
    }

    pub fn not_running(&self) -> Error {
        let ending = self.progress.borrow().exit_code.map(|code| format!(", and exited with code {code}"));
        let message =
            format!("service {} is not running{}; see `aenv logs`", self.spec.name, ending.unwrap_or_default());
        Error::new(Code::FailedPrecondition, message)
    }

    /// Returns once it has ended for good. Its supervisor does the work, so a caller may leave.
    pub async fn stop(&self, at_once: bool) {
        self.stop.set(self.stop.get().max(Some(if at_once { Stop::AtOnce } else { Stop::Gently })));
        self.changed.notify_waiters();
        self.until(|| (self.progress.borrow().state == ServiceState::Exited).then_some(())).await;
        self.end_checks();
        let _ = self.daemons.borrow().as_ref().map(Cgroup::kill);
    }

    pub fn end_checks(&self) {
        if let Some(checks) = self.checks.take() {
            checks.abort();
            self.update(|progress| progress.health = None);
        }
    }

    pub async fn until_told(&self, stop: Stop) {
        self.until(|| (self.stop.get() >= Some(stop)).then_some(())).await;
    }

    pub fn is_told_to_stop(&self) -> bool {
        self.stop.get().is_some()
    }

    /// Whether it meets a dependant's condition, once that is certain.
    pub fn meets(&self, condition: Condition) -> Option<bool> {
        let progress = self.progress.borrow();
        let has_exited = progress.state == ServiceState::Exited;
        let is_met = match condition {
            Condition::Started => progress.state == ServiceState::Running || progress.exit_code.is_some(),
            Condition::Healthy => progress.was_healthy,
            Condition::Completed => has_exited && progress.exit_code == Some(0),
        };
        (is_met || has_exited).then_some(is_met)
    }

    pub fn readiness(&self) -> Readiness {
        let Progress { state, health, exit_code, has_settled, problem, .. } = &*self.progress.borrow();
        let describe = |what: &str| {
            let subject = match self.container {
                Some(_) => format!("service {}", self.spec.name),
                None => "the entrypoint".to_owned(),
            };
            // Once it has failed by itself, a health check that happened to run before that explains nothing.
            let has_failed = *state == ServiceState::Exited && exit_code.is_some_and(|code| code != 0);
            let problem = problem.as_ref().filter(|_| !has_failed);
            let problem = problem.map(|problem| format!(": {problem}")).unwrap_or_default();
            format!("{subject} {what}{problem}{}", self.log.borrow().tail())
        };
        // A project is of no use without its default service. A sandbox outlives its entrypoint.
        let must_run = self.is_default && self.container.is_some();
        match (state, exit_code, health) {
            (ServiceState::Waiting, ..) => Readiness::Waiting(describe("has not started")),
            (ServiceState::Restarting, ..) => Readiness::Waiting(describe("keeps exiting")),
            (ServiceState::Exited, None, _) => Readiness::Failed(describe("did not start")),
            (ServiceState::Exited, Some(code), _) if *code != 0 || must_run => {
                Readiness::Failed(describe(&format!("exited with code {code}")))
            }
            (.., Some(Health::Unhealthy)) => Readiness::Failed(describe("is unhealthy")),
            (.., Some(Health::Starting)) => Readiness::Waiting(describe("is not healthy yet")),
            (ServiceState::Running, _, None) if !has_settled => Readiness::Waiting(describe("has only just started")),
            _ => Readiness::Ready,
        }
    }
}
