//! Every legal move of a sandbox, as one pure function. `docs/architecture.md` draws it.
//!
//! A sandbox's task asks [`next`] before it does anything, and checks afterwards that the move ended where this file says.
//! A move that fails leaves the sandbox where it was, unless its guest is lost on the way.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    /// It is not in the catalog yet.
    New,
    /// An earlier server left its guest running, and this one has not reached that yet.
    Adopting,
    Running,
    Paused,
    /// It is saved, on its way to another node. To clients it runs.
    Moving,
    /// It ended although nobody meant it to, and can be restored from its last snapshot.
    Failed,
    Ended,
    /// It runs on another node.
    Elsewhere,
}

/// A request, reduced to what decides whether it is legal.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Event {
    Client(Call),
    Node(Duty),
}

/// What a client asks for. Only the sandbox's own node may answer, so it is claimed first.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Call {
    Connect {
        accepts_running: bool,
    },
    /// Traffic that found no open entrance.
    Traffic {
        resumes: bool,
    },
    /// Asks for the entrance, and starts nothing for it.
    Look,
    Pause,
    Snapshot,
    Rollback,
    Restore,
    /// Puts it back to its state in a checkpoint.
    Recall {
        as_paused: bool,
    },
    Delete,
    SetTimeout,
    SetNetwork,
    SetRetention,
    Expire {
        is_due: bool,
    },
}

/// What the node does of its own accord. Where that does not apply, nothing happens.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Duty {
    Start,
    Adopt,
    /// The guest is gone.
    Lose,
    Deadline {
        pauses: bool,
    },
    Reclaim,
    Depart,
    Arrive,
    LetGo,
    Reconcile,
    Peek,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Move {
    /// Carry it out, and end in this phase. From `Running` to `Running`, a new guest replaces the old.
    To(Phase),
    /// Carry it out, and keep the phase and the guest.
    Stay,
    /// Take whichever phase the catalog has.
    FollowCatalog,
    /// Answer that all is well, and do nothing.
    Nothing,
    /// End the journey between nodes, and then ask again.
    ArriveFirst,
    /// Ask again once the guest has been adopted.
    Wait,
    Refuse(Refusal),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Refusal {
    AlreadyRunning,
    AlreadyPaused,
    /// A paused sandbox has no timeout.
    NoTimeout,
    /// A paused sandbox takes no traffic.
    NotResumed,
    NotFailed,
    Ended,
    Elsewhere,
}

pub fn next(phase: Phase, event: Event) -> Move {
    match event {
        Event::Client(call) => on_call(phase, call),
        Event::Node(duty) => on_duty(phase, duty),
    }
}

fn on_call(phase: Phase, call: Call) -> Move {
    use Move::{ArriveFirst, Nothing, Refuse, Stay, To, Wait};

    match (phase, call) {
        (Phase::New | Phase::Ended, _) => Refuse(Refusal::Ended),
        (Phase::Elsewhere, _) => Refuse(Refusal::Elsewhere),
        (_, Call::Delete) => To(Phase::Ended),
        (Phase::Failed, Call::Restore) => To(Phase::Running),
        (Phase::Failed | Phase::Paused | Phase::Running, Call::Recall { as_paused }) => {
            To(if as_paused { Phase::Paused } else { Phase::Running })
        }
        (Phase::Failed, _) => Refuse(Refusal::Ended),
        (_, Call::Restore) => Refuse(Refusal::NotFailed),
        (Phase::Paused, Call::Expire { is_due: true }) => To(Phase::Ended),
        (_, Call::Expire { .. }) => Nothing,
        (Phase::Moving, _) => ArriveFirst,

        (Phase::Paused, Call::Connect { .. } | Call::Traffic { resumes: true } | Call::Rollback) => To(Phase::Running),
        (Phase::Paused, Call::Traffic { resumes: false }) => Refuse(Refusal::NotResumed),
        (Phase::Paused, Call::Pause) => Refuse(Refusal::AlreadyPaused),
        (Phase::Paused, Call::SetTimeout) => Refuse(Refusal::NoTimeout),
        (Phase::Paused, Call::Snapshot | Call::SetNetwork | Call::SetRetention) => Stay,
        (Phase::Paused, Call::Look) => Nothing,

        // These need only the record, so they are answered while the guest is still out of reach.
        (Phase::Running | Phase::Adopting, Call::Connect { accepts_running: false }) => Refuse(Refusal::AlreadyRunning),
        (Phase::Running | Phase::Adopting, Call::Connect { .. } | Call::SetTimeout | Call::SetRetention) => Stay,
        (Phase::Adopting, _) => Wait,

        (Phase::Running, Call::Pause) => To(Phase::Paused),
        (Phase::Running, Call::Rollback) => To(Phase::Running),
        (Phase::Running, Call::Snapshot | Call::SetNetwork) => Stay,
        (Phase::Running, Call::Traffic { .. } | Call::Look) => Nothing,
    }
}

fn on_duty(phase: Phase, duty: Duty) -> Move {
    use Move::{FollowCatalog, Nothing, Stay, To, Wait};

    match (duty, phase) {
        (Duty::Start, Phase::New) => To(Phase::Running),
        (Duty::Adopt, Phase::Adopting) => To(Phase::Running),
        (Duty::Arrive, Phase::Moving) => To(Phase::Running),
        (Duty::Lose, Phase::Running | Phase::Adopting) => To(Phase::Failed),
        (Duty::Deadline { pauses: false }, Phase::Running | Phase::Adopting | Phase::Moving) => To(Phase::Ended),
        (Duty::Deadline { pauses: true }, Phase::Running | Phase::Moving) => To(Phase::Paused),
        (Duty::Deadline { pauses: true } | Duty::Depart, Phase::Adopting) => Wait,
        (Duty::Reclaim, Phase::Running) => Stay,
        (Duty::Depart, Phase::Running) => To(Phase::Moving),
        (Duty::Depart, Phase::Moving) => Stay,
        (Duty::LetGo, Phase::Paused | Phase::Moving | Phase::Failed | Phase::Ended) => Stay,
        (Duty::Reconcile, Phase::Running | Phase::Adopting) => FollowCatalog,
        (Duty::Peek, _) => Stay,
        (
            Duty::Start
            | Duty::Adopt
            | Duty::Arrive
            | Duty::Lose
            | Duty::Deadline { .. }
            | Duty::Reclaim
            | Duty::Depart
            | Duty::LetGo
            | Duty::Reconcile,
            _,
        ) => Nothing,
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::select, test_runner::RngSeed};

    use super::*;

    /// What clients can tell of a sandbox. They never learn of restarts, shrinks or journeys between nodes.
    #[derive(Debug, Clone, Copy, PartialEq)]
    enum Seen {
        Running,
        Paused,
        Restorable,
        Gone,
    }

    impl Seen {
        fn of(phase: Phase) -> Self {
            match phase {
                Phase::Running | Phase::Adopting | Phase::Moving | Phase::Elsewhere => Self::Running,
                Phase::Paused => Self::Paused,
                Phase::Failed => Self::Restorable,
                Phase::New | Phase::Ended => Self::Gone,
            }
        }

        /// The rules as the manual gives them. A call that is refused has no outcome.
        fn after(self, call: Call) -> Option<Self> {
            let is_live = matches!(self, Self::Running | Self::Paused);
            let is_running = self == Self::Running;
            match call {
                Call::Delete => (self != Self::Gone).then_some(Self::Gone),
                Call::Restore => (self == Self::Restorable).then_some(Self::Running),
                Call::Recall { as_paused } => {
                    (self != Self::Gone).then_some(if as_paused { Self::Paused } else { Self::Running })
                }
                _ if !is_live => None,
                Call::Connect { accepts_running } => (accepts_running || !is_running).then_some(Self::Running),
                Call::Traffic { resumes } => (resumes || is_running).then_some(Self::Running),
                Call::Rollback => Some(Self::Running),
                Call::Pause => is_running.then_some(Self::Paused),
                Call::SetTimeout => is_running.then_some(self),
                Call::Expire { is_due: true } if !is_running => Some(Self::Gone),
                Call::Expire { .. } | Call::Look | Call::Snapshot | Call::SetNetwork | Call::SetRetention => Some(self),
            }
        }
    }

    #[derive(Debug, Clone, Copy)]
    enum Step {
        Call(Call),
        Duty(Duty),
        RestartServer,
    }

    fn steps() -> impl Strategy<Value = Step> {
        let mut calls = vec![Call::Look, Call::Pause, Call::Snapshot, Call::Rollback, Call::Restore];
        calls.extend([Call::SetTimeout, Call::SetNetwork, Call::SetRetention, Call::Expire { is_due: false }]);
        calls.extend([true, false].map(|accepts_running| Call::Connect { accepts_running }));
        calls.extend([true, false].map(|resumes| Call::Traffic { resumes }));
        calls.extend([true, false].map(|as_paused| Call::Recall { as_paused }));
        let mut duties = vec![Duty::Start, Duty::Adopt, Duty::Lose, Duty::Reclaim, Duty::Depart, Duty::Arrive];
        duties.extend([Duty::LetGo, Duty::Reconcile, Duty::Peek, Duty::Deadline { pauses: true }]);
        let endings = vec![
            Step::Call(Call::Delete),
            Step::Call(Call::Expire { is_due: true }),
            Step::Duty(Duty::Deadline { pauses: false }),
        ];
        prop_oneof![
            12 => select(calls).prop_map(Step::Call),
            10 => select(duties).prop_map(Step::Duty),
            3 => Just(Step::RestartServer),
            1 => select(endings),
        ]
    }

    /// Plays an event as the driver does when every move succeeds. Returns whether it was accepted.
    fn play(phase: &mut Phase, event: Event) -> bool {
        let first = match next(*phase, event) {
            Move::ArriveFirst => Some(Duty::Arrive),
            Move::Wait => Some(Duty::Adopt),
            _ => None,
        };
        if let Some(duty) = first {
            assert_eq!(next(*phase, Event::Node(duty)), Move::To(Phase::Running), "{event:?} would wait for ever");
            *phase = Phase::Running;
        }
        match next(*phase, event) {
            Move::To(target) => *phase = target,
            Move::Stay | Move::FollowCatalog | Move::Nothing => {}
            Move::Refuse(_) => return false,
            Move::ArriveFirst | Move::Wait => panic!("{event:?} was put off twice"),
        }
        true
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]

        #[test]
        fn clients_see_the_manuals_rules_whatever_the_node_does(steps in prop::collection::vec(steps(), 1..60)) {
            let mut phase = Phase::New;
            prop_assert!(play(&mut phase, Event::Node(Duty::Start)));
            let mut seen = Seen::Running;
            for step in steps {
                match step {
                    Step::Call(call) => {
                        let expected = seen.after(call);
                        prop_assert_eq!(play(&mut phase, Event::Client(call)), expected.is_some(), "{:?}", call);
                        seen = expected.unwrap_or(seen);
                    }
                    Step::Duty(duty) => {
                        seen = match (duty, seen) {
                            (Duty::Deadline { pauses: true }, Seen::Running) => Seen::Paused,
                            (Duty::Deadline { pauses: false }, Seen::Running) => Seen::Gone,
                            // One that is moving has no guest to lose.
                            (Duty::Lose, Seen::Running) if phase != Phase::Moving => Seen::Restorable,
                            _ => seen,
                        };
                        prop_assert!(play(&mut phase, Event::Node(duty)));
                    }
                    Step::RestartServer if phase == Phase::Running => phase = Phase::Adopting,
                    Step::RestartServer => {}
                }
                prop_assert_eq!(Seen::of(phase), seen, "after {:?}", step);
                if seen != Seen::Gone {
                    prop_assert_eq!(next(phase, Event::Client(Call::Delete)), Move::To(Phase::Ended));
                }
            }
        }

        #[test]
        fn nothing_is_done_to_a_sandbox_that_runs_on_another_node(step in steps()) {
            match step {
                Step::Call(call) => {
                    prop_assert_eq!(next(Phase::Elsewhere, Event::Client(call)), Move::Refuse(Refusal::Elsewhere));
                }
                Step::Duty(Duty::Peek) | Step::RestartServer => {}
                Step::Duty(duty) => prop_assert_eq!(next(Phase::Elsewhere, Event::Node(duty)), Move::Nothing),
            }
        }
    }
}
