//! The owners of one export, and the failed requests that wait for their end.
//!
//! A guest that is told of an I/O error passes it to its programs, whose failure then looks like their own. So:
//!
//! - The answer to a hypervisor's failed request is withheld, and the owner is marked as doomed. The node asks for the
//!   doomed owners, kills their hypervisors, and then abandons them.
//! - A process cannot die while a request of its own is unanswered. So the answer is sent as soon as all who may have
//!   made the request are abandoned or gone.
//! - Owners of the same memory share one file. Each hypervisor runs as a user of its own, which tells their requests
//!   apart. One that waits for the same page asks for it again once the first has its answer.

use std::collections::{BTreeMap, BTreeSet};

use parking_lot::Mutex;

use crate::{Error, pool::Job};

/// Who made a request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Requester {
    /// The node or one of its tools, which can deal with an error.
    Host,
    /// The hypervisor of an export that is not shared.
    Hypervisor,
    /// The hypervisor that runs as this user.
    User(u32),
}

#[derive(Default)]
pub struct Owners(Mutex<State>);

#[derive(Default)]
struct State {
    by_name: BTreeMap<String, Owner>,
    withheld: Vec<Withheld>,
}

#[derive(Default)]
struct Owner {
    /// The user that its hypervisor runs as, once that is known.
    user: Option<u32>,
    is_abandoned: bool,
    /// The first failure that its hypervisor met.
    doom: Option<Error>,
    /// The latest failure that the host met.
    host_failure: Option<Error>,
}

struct Withheld {
    /// The owners that may have made the request, and are not abandoned yet.
    awaited: BTreeSet<String>,
    answer: Job,
}

impl Owners {
    pub fn add(&self, name: &str) {
        self.0.lock().by_name.entry(name.to_owned()).or_default();
    }

    pub fn identify(&self, name: &str, user: u32) {
        if let Some(owner) = self.0.lock().by_name.get_mut(name) {
            owner.user = Some(user);
        }
    }

    /// From now on, the owner's failed requests are answered at once.
    pub fn abandon(&self, name: &str) {
        let mut state = self.0.lock();
        if let Some(owner) = state.by_name.get_mut(name) {
            owner.is_abandoned = true;
        }
        let is_due = |request: &mut Withheld| request.awaited.remove(name) && request.awaited.is_empty();
        let due: Vec<_> = state.withheld.extract_if(.., is_due).collect();
        drop(state);
        for request in due {
            (request.answer)();
        }
    }

    pub fn remove(&self, name: &str) {
        self.abandon(name);
        self.0.lock().by_name.remove(name);
    }

    /// Whether nobody has a use for the export's requests any more.
    pub fn are_abandoned(&self) -> bool {
        self.0.lock().by_name.values().all(|owner| owner.is_abandoned)
    }

    /// Notes that a request has failed, and calls `answer` once no guest can hear of it.
    pub fn fail(&self, requester: Requester, cause: &Error, answer: Job) {
        let mut state = self.0.lock();
        let is_known = |user| state.by_name.values().any(|owner| owner.user == Some(user));
        // A hypervisor that is still loading may not have shown its user yet.
        let user = match requester {
            Requester::User(user) if is_known(user) => Some(user),
            _ => None,
        };
        let mut awaited = BTreeSet::new();
        for (name, owner) in &mut state.by_name {
            if requester == Requester::Host {
                owner.host_failure = Some(cause.clone());
            } else if !owner.is_abandoned && (requester == Requester::Hypervisor || owner.user == user) {
                owner.doom.get_or_insert_with(|| cause.clone());
                awaited.insert(name.clone());
            }
        }
        if awaited.is_empty() {
            drop(state);
            answer();
        } else {
            state.withheld.push(Withheld { awaited, answer });
        }
    }

    /// Marks all owners as doomed, though no request waits.
    pub fn doom(&self, cause: &Error) {
        for owner in self.0.lock().by_name.values_mut() {
            owner.doom.get_or_insert_with(|| cause.clone());
        }
    }

    pub fn doomed(&self) -> Vec<String> {
        let state = self.0.lock();
        state.by_name.iter().filter(|(_, owner)| owner.doom.is_some()).map(|(name, _)| name.clone()).collect()
    }

    pub fn doom_of(&self, name: &str) -> Option<Error> {
        self.0.lock().by_name.get(name)?.doom.clone()
    }

    pub fn host_failure_of(&self, name: &str) -> Option<Error> {
        self.0.lock().by_name.get(name)?.host_failure.clone()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::ErrorKind;

    /// Fails a request, and returns a test of whether it has been answered since the last test.
    fn fail(owners: &Owners, requester: Requester) -> impl Fn() -> bool {
        let (sender, answers) = mpsc::channel();
        owners.fail(requester, &Error::new(ErrorKind::Damaged, "bad"), Box::new(move || sender.send(()).unwrap()));
        move || answers.try_recv().is_ok()
    }

    #[test]
    fn a_request_of_an_unknown_user_waits_for_all_owners_that_may_have_made_it() {
        let owners = Owners::default();
        for name in ["known", "loading", "loading too"] {
            owners.add(name);
        }
        owners.identify("known", 1);
        assert!(fail(&owners, Requester::Host)());
        assert!(owners.doomed().is_empty());

        let is_answered = fail(&owners, Requester::User(2));
        assert_eq!(owners.doomed(), ["loading", "loading too"]);
        owners.abandon("loading");
        assert!(!is_answered());
        owners.remove("loading too");
        assert!(is_answered());
        assert!(fail(&owners, Requester::User(2))());
        assert!(owners.doom_of("known").is_none());
    }
}
