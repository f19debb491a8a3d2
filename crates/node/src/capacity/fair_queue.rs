//! A queue in which teams take turns, however many waiters each has.

use aenv_api::team::Team;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::keyed_locks::KeyedLocks;

pub struct FairQueue {
    places: Semaphore,
    /// Only the first waiter of each team is in the semaphore's own queue, which is in order of arrival.
    lanes: KeyedLocks,
}

impl FairQueue {
    pub fn new(places: usize) -> Self {
        Self { places: Semaphore::new(places), lanes: KeyedLocks::default() }
    }

    pub fn is_full(&self) -> bool {
        self.places.available_permits() == 0
    }

    /// Work that is no team's has a lane of its own.
    pub async fn enter(&self, team: Option<&Team>) -> SemaphorePermit<'_> {
        let _first = self.lanes.take(team.map(Team::to_string).unwrap_or_default()).await;
        self.places.acquire().await.expect("the semaphore is never closed")
    }
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;
    use parking_lot::Mutex;

    use super::*;

    #[tokio::test]
    async fn a_team_that_comes_after_a_burst_does_not_wait_for_it() {
        let queue = FairQueue::new(1);
        let served = Mutex::new(String::new());
        let wait = async |name: char| {
            let _place = queue.enter(Some(&name.to_string().parse().unwrap())).await;
            tokio::task::yield_now().await;
            served.lock().push(name);
        };
        join_all("aaaaaaaabb".chars().map(wait)).await;
        assert_eq!(*served.lock(), "aababaaaaa");
    }
}
