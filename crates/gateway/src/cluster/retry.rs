//! Whether another node is asked after one has not taken a request.
//!
//! Only a request that is known to have had no effect gets here. One that may have reached a handler is never sent again.

use aenv_node::Room;

/// Why a node did not take a request.
#[derive(Clone, Copy, Debug)]
pub enum Setback {
    /// It has no room.
    Full,
    /// It is being drained, has no lease, or does not have the sandbox.
    Refused,
    Unreachable,
}

/// Why the node was chosen.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Basis {
    /// The catalog says that it has the sandbox.
    Owner,
    /// It had the sandbox when this gateway last looked.
    Remembered,
    /// Others could do the work too.
    Preferred,
}

#[derive(Debug, PartialEq)]
pub enum Next {
    /// Ask another, and come back to this node's queue if all are full.
    PassOver,
    /// Ask another, and never this one again.
    Exclude,
    /// The client gets the node's refusal or, if there was none, is told that no node can be had.
    GiveUp,
}

/// `room` is what the node was asked for.
pub fn decide(setback: Setback, basis: Basis, room: Option<Room>) -> Next {
    match setback {
        Setback::Full if room == Some(Room::Now) => Next::PassOver,
        // The request has waited in that node's queue already, and should not wait in another.
        Setback::Full => Next::GiveUp,
        Setback::Unreachable if basis == Basis::Owner => Next::GiveUp,
        Setback::Refused | Setback::Unreachable => Next::Exclude,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_node_is_asked_only_if_it_could_do_better() {
        for (setback, basis, room, next) in [
            (Setback::Full, Basis::Preferred, Some(Room::Now), Next::PassOver),
            (Setback::Full, Basis::Owner, Some(Room::Now), Next::PassOver),
            (Setback::Full, Basis::Preferred, Some(Room::Soon), Next::GiveUp),
            (Setback::Full, Basis::Remembered, None, Next::GiveUp),
            (Setback::Refused, Basis::Owner, None, Next::Exclude),
            (Setback::Unreachable, Basis::Owner, None, Next::GiveUp),
            (Setback::Unreachable, Basis::Remembered, None, Next::Exclude),
            (Setback::Unreachable, Basis::Preferred, Some(Room::Soon), Next::Exclude),
        ] {
            assert_eq!(decide(setback, basis, room), next, "{setback:?} {basis:?} {room:?}");
        }
    }
}
