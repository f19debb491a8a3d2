//! The IDs by which a repeated call is recognised. [`aenv_api::agent::repeat`] describes the protocol.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::time::Duration;

use aenv_api::agent::repeat::{ID_HEADER, MAX_ID_LENGTH, RESERVED_HEADER, ReserveRequest};
use sha2::{Digest as _, Sha256};

use crate::error::{Code, Error, Result, invalid};
use crate::server::Call;

/// How many reservations may wait for their calls. The oldest goes first, and its call is then refused.
const KEPT_RESERVATIONS: usize = 4096;

/// Stands for text of any length, so that remembering an ID or a request has a fixed cost.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Digest(u128);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        let hash = Sha256::digest(bytes);
        Self(u128::from_le_bytes(std::array::from_fn(|index| hash[index])))
    }

    fn of_id(id: &[u8]) -> Result<Self> {
        if (1..=MAX_ID_LENGTH).contains(&id.len()) && id.iter().all(u8::is_ascii_graphic) {
            Ok(Self::of(id))
        } else {
            Err(invalid(format!("a call's ID must be 1 to {MAX_ID_LENGTH} visible ASCII characters, such as a UUID")))
        }
    }
}

/// What a call's headers say about repeating it.
#[derive(Clone, Copy)]
pub struct Repeatable {
    pub id: Digest,
    must_be_reserved: bool,
}

impl Repeatable {
    /// `None` for a call without an ID.
    pub fn of(call: &Call) -> Result<Option<Self>> {
        let header = |name| call.head.headers.get(name).map(|value| value.as_bytes());
        let must_be_reserved = match header(RESERVED_HEADER) {
            None | Some(b"false") => false,
            Some(b"true") => true,
            Some(_) => return Err(invalid(format!("{RESERVED_HEADER} must be true or false"))),
        };
        match header(ID_HEADER) {
            Some(id) => Ok(Some(Self { id: Digest::of_id(id)?, must_be_reserved })),
            None if must_be_reserved => Err(invalid(format!("{RESERVED_HEADER} needs the call's ID in {ID_HEADER}"))),
            None => Ok(None),
        }
    }
}

/// The refusal of a call whose ID names another.
pub fn id_in_use() -> Error {
    Error::new(Code::AlreadyExists, format!("this {ID_HEADER} was used for a different request; give each its own"))
}

/// The IDs whose calls have been announced and have had no effect yet, oldest first.
///
/// With each is how long its command waits for a client that has gone.
#[derive(Default)]
pub struct Reservations(RefCell<VecDeque<(Digest, Duration)>>);

impl Reservations {
    pub fn add(&self, request: &ReserveRequest) -> Result<()> {
        let id = Digest::of_id(request.id.as_bytes())?;
        self.remove(id);
        let mut reservations = self.0.borrow_mut();
        if reservations.len() == KEPT_RESERVATIONS {
            reservations.pop_front();
        }
        reservations.push_back((id, Duration::from_secs(request.wait_seconds)));
        Ok(())
    }

    /// Decides whether a call whose ID is not in use may go ahead, and gives the wait that was reserved with it.
    pub fn admit(&self, call: Repeatable) -> Result<Duration> {
        match self.0.borrow().iter().rfind(|(id, _)| *id == call.id) {
            Some(&(_, wait)) => Ok(wait),
            None if call.must_be_reserved => Err(Error::new(
                Code::NotFound,
                "the sandbox does not know this call's ID, as happens after a rollback or a reboot",
            )),
            None => Ok(Duration::ZERO),
        }
    }

    /// Called after a rollback, since any of these calls may have run in the time that was undone.
    pub fn clear(&self) {
        self.0.borrow_mut().clear();
    }

    /// Called when the call begins to have an effect, so that it is not admitted again once it has been forgotten.
    pub fn remove(&self, id: Digest) {
        self.0.borrow_mut().retain(|(reserved, _)| *reserved != id);
    }
}
