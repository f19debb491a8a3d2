//! The requests that wait for one sandbox.
//!
//! They are served in order of arrival, with two exceptions. A delete goes first, and cuts short the operation under way.
//! So does a deadline, once the requests that came in time to avert it have been served. Those are finitely many, so no
//! amount of traffic can keep a sandbox alive.

use std::{collections::VecDeque, convert::Infallible, time::Duration};

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::request::{Answer, Request};
use crate::{
    error::{Error, ErrorKind, Result},
    interrupt::{Interrupt, Urgency},
};

const LONGEST_QUEUE: usize = 1024;

pub struct Waiting {
    pub request: Request,
    pub arrived_at: Timestamp,
    pub reply: oneshot::Sender<Result<Answer>>,
}

impl Waiting {
    fn is_delete(&self) -> bool {
        matches!(self.request, Request::Delete)
    }

    fn averts(&self, deadline: Deadline) -> bool {
        deadline.may_be_averted_by(&self.request, self.arrived_at)
    }
}

#[derive(Clone, Copy)]
pub struct Deadline {
    pub time: Timestamp,
    pub urgency: Urgency,
}

impl Deadline {
    pub fn has_passed(self) -> bool {
        self.time <= Timestamp::now()
    }

    pub fn may_be_averted_by(self, request: &Request, arrived_at: Timestamp) -> bool {
        arrived_at <= self.time && request.may_avert_deadline()
    }

    /// Returns once there is a deadline and it has passed.
    pub async fn passed(deadline: Option<Self>) -> Self {
        let Some(deadline) = deadline else { return std::future::pending().await };
        // The timer does not follow the clock if that is set back.
        while !deadline.has_passed() {
            tokio::time::sleep(deadline.time.duration_since(Timestamp::now()).try_into().unwrap_or(Duration::ZERO))
                .await;
        }
        deadline
    }
}

/// Any task may push. Only the sandbox's own task does anything else.
#[derive(Default)]
pub struct Queue {
    /// The interrupt is changed only under this lock, so that it is raised whenever a delete waits.
    waiting: Mutex<VecDeque<Waiting>>,
    pushed: Notify,
    interrupt: Interrupt,
}

impl Queue {
    pub fn interrupt(&self) -> &Interrupt {
        &self.interrupt
    }

    pub fn push(&self, id: &str, request: Request) -> Result<oneshot::Receiver<Result<Answer>>> {
        let mut waiting = self.waiting.lock();
        if waiting.len() >= LONGEST_QUEUE && !request.is_vital() {
            let message =
                format!("sandbox {id} has {LONGEST_QUEUE} requests waiting; try again when they are answered");
            return Err(Error::new(ErrorKind::TooMany, message));
        }
        let (reply, answer) = oneshot::channel();
        let new = Waiting { request, arrived_at: Timestamp::now(), reply };
        if new.is_delete() {
            let earlier_deletes = waiting.partition_point(Waiting::is_delete);
            waiting.insert(earlier_deletes, new);
            self.interrupt.set(Urgency::Delete);
        } else {
            waiting.push_back(new);
        }
        self.pushed.notify_one();
        Ok(answer)
    }

    pub fn pop(&self) -> Option<Waiting> {
        self.pop_first(|_| true)
    }

    /// A request that must be served before anything else happens to the sandbox.
    pub fn pop_urgent(&self, deadline: Option<Deadline>) -> Option<Waiting> {
        let passed = deadline.filter(|deadline| deadline.has_passed());
        self.pop_first(|waiting| waiting.is_delete() || passed.is_some_and(|deadline| waiting.averts(deadline)))
    }

    /// Waits for a request that `can_serve` accepts.
    pub async fn next(&self, can_serve: impl Fn(&Waiting) -> bool) -> Waiting {
        loop {
            match self.pop_first(&can_serve) {
                Some(waiting) => return waiting,
                None => self.pushed.notified().await,
            }
        }
    }

    fn pop_first(&self, is_wanted: impl Fn(&Waiting) -> bool) -> Option<Waiting> {
        let mut waiting = self.waiting.lock();
        let position = waiting.iter().position(is_wanted)?;
        let popped = waiting.remove(position);
        self.set_urgency(&waiting, Urgency::None);
        popped
    }

    /// Runs beside an operation, and has it cut short when the deadline passes. If the operation `may_avert` the deadline,
    /// or a request that waits may, that is put off by `reprieve`.
    pub async fn press_at(&self, deadline: Option<Deadline>, may_avert: bool, reprieve: Duration) -> Infallible {
        let deadline = Deadline::passed(deadline).await;
        if may_avert || self.waiting.lock().iter().any(|waiting| waiting.averts(deadline)) {
            let time = deadline.time.checked_add(reprieve).unwrap_or(Timestamp::MAX);
            Deadline::passed(Some(Deadline { time, ..deadline })).await;
        }
        self.set_urgency(&self.waiting.lock(), deadline.urgency);
        std::future::pending().await
    }

    /// Undoes [`Self::press_at`], so that the deadline does not cut its own pause short.
    pub fn stop_pressing(&self) {
        self.set_urgency(&self.waiting.lock(), Urgency::None);
    }

    fn set_urgency(&self, waiting: &VecDeque<Waiting>, urgency: Urgency) {
        let is_deleting = waiting.front().is_some_and(Waiting::is_delete);
        self.interrupt.set(if is_deleting { Urgency::Delete } else { urgency });
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    const LONG: Duration = Duration::from_secs(3600);

    fn push(queue: &Queue, request: Request) {
        drop(queue.push("a", request).unwrap());
    }

    /// A deadline that is later than the requests so far, and earlier than any to come.
    fn passed_deadline() -> Option<Deadline> {
        let time = Timestamp::now();
        std::thread::sleep(Duration::from_millis(2));
        Some(Deadline { time, urgency: Urgency::Timeout })
    }

    #[test]
    fn a_delete_overtakes_a_full_queue_and_interrupts_until_it_is_served() {
        let queue = Queue::default();
        for _ in 0..LONGEST_QUEUE {
            push(&queue, Request::Look);
        }
        assert_eq!(queue.push("a", Request::Look).err().unwrap().kind, ErrorKind::TooMany);
        assert!(queue.pop_urgent(None).is_none());

        push(&queue, Request::Delete);
        queue.stop_pressing();
        assert_eq!(queue.interrupt().urgency(), Urgency::Delete);
        assert!(queue.pop_urgent(None).unwrap().is_delete());
        assert_eq!(queue.interrupt().urgency(), Urgency::None);
    }

    #[tokio::test]
    async fn only_a_request_that_came_in_time_and_may_avert_the_deadline_goes_before_it() {
        let queue = Queue::default();
        push(&queue, Request::Look);
        push(&queue, Request::SetTimeout(Duration::from_secs(1)));
        let deadline = passed_deadline();
        push(&queue, Request::SetTimeout(Duration::from_secs(2)));

        assert!(queue.press_at(deadline, false, LONG).now_or_never().is_none());
        assert_eq!(queue.interrupt().urgency(), Urgency::None);
        let first = queue.pop_urgent(deadline).unwrap().request;
        assert!(matches!(first, Request::SetTimeout(timeout) if timeout.as_secs() == 1));
        assert!(queue.pop_urgent(deadline).is_none());

        assert!(queue.press_at(deadline, false, LONG).now_or_never().is_none());
        assert_eq!(queue.interrupt().urgency(), Urgency::Timeout);
        queue.stop_pressing();
        assert_eq!(queue.interrupt().urgency(), Urgency::None);
        assert!(matches!(queue.pop().unwrap().request, Request::Look));
    }

    #[tokio::test]
    async fn an_operation_that_may_avert_the_deadline_is_spared_until_the_reprieve_is_over() {
        let queue = Queue::default();
        let deadline = passed_deadline();
        assert!(queue.press_at(deadline, true, LONG).now_or_never().is_none());
        assert_eq!(queue.interrupt().urgency(), Urgency::None);
        assert!(queue.press_at(deadline, true, Duration::from_millis(1)).now_or_never().is_none());
        assert_eq!(queue.interrupt().urgency(), Urgency::Timeout);
    }
}
