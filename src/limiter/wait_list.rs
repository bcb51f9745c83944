//! The tasks that wait for turns, so that a turn which one of them abandons is not lost.
//!
//! A limiter can take back only the last turn that it has promised. If tasks time out further ahead,
//! their turns go unused while new ones are promised ever later, until no task lives to see its turn.
//! So the task with the last turn moves into an abandoned turn, and its own goes back to
//! the limiter. No task is ever delayed by this, and the turns themselves never change.

use std::{
    collections::{BTreeMap, BTreeSet},
    future::poll_fn,
    pin::pin,
    sync::{Arc, Mutex, PoisonError},
    task::{Poll, Waker},
    time::Duration,
};

use super::hold::{Hold, give_back, next_sleep};
use crate::{
    algorithm::KeyLimit,
    math::{MIX, mul_high},
};

/// How many abandoned turns a task tries, earliest first, for one that is large enough.
const TRIES: usize = 32;

/// The lists that have a task in them, striped by key. Only tasks that must wait come here.
static LISTS: [Mutex<BTreeMap<ListKey, WaitList>>; 32] = [const { Mutex::new(BTreeMap::new()) }; 32];

/// Tasks can use each other's turns if they wait for the same keys of the same limiters.
/// This has each limiter's address, with the key's hash and limit.
type ListKey = Vec<(usize, u64, KeyLimit)>;

/// A turn's time, the state that it left and its first task's number. The turn promised last sorts last.
type TurnId = (u64, u64, u64);

struct Turn {
    holds: Vec<Hold>,
    /// The units of each hold that no task has.
    unused: Vec<u64>,
    /// How many tasks have this turn. Small ones can share the turn of a large one.
    tasks: usize,
}

struct Task {
    turn: TurnId,
    costs: Vec<u64>,
    has_moved: bool,
    waker: Option<Waker>,
}

#[derive(Default)]
struct WaitList {
    turns: BTreeMap<TurnId, Turn>,
    /// The turns that have unused units.
    abandoned: BTreeSet<TurnId>,
    tasks: BTreeMap<u64, Task>,
    /// The tasks by their turns.
    order: BTreeSet<(TurnId, u64)>,
    next_number: u64,
    /// Used once the lock is released, since waking a task can run any code.
    to_wake: Vec<Waker>,
}

impl WaitList {
    fn join(&mut self, holds: Vec<Hold>) -> u64 {
        let number = self.next_number;
        self.next_number += 1;
        let turn = (holds[0].receipt.time, holds[0].receipt.after, number);
        let costs = holds.iter().map(|hold| hold.receipt.cost).collect();
        self.turns.insert(turn, Turn { unused: vec![0; holds.len()], holds, tasks: 1 });
        self.order.insert((turn, number));
        self.tasks.insert(number, Task { turn, costs, has_moved: false, waker: None });
        number
    }

    /// Takes a task out of its turn. Unless it `went` ahead, its units are left for others.
    fn leave(&mut self, number: u64, went: bool) -> Option<Task> {
        let task = self.tasks.remove(&number)?;
        let turn = self.turns.get_mut(&task.turn)?;
        turn.tasks -= 1;
        self.order.remove(&(task.turn, number));
        if went {
            // What has been used must not go back to the limiter.
            turn.holds.iter_mut().for_each(|hold| hold.receipt.cost = 0);
        } else {
            turn.unused.iter_mut().zip(&task.costs).for_each(|(unused, cost)| *unused += cost);
        }
        if !went || turn.tasks == 0 {
            self.abandoned.insert(task.turn);
        }
        Some(task)
    }

    /// Moves the tasks with the last turns into abandoned ones, and gives back the turns at the end.
    fn fill_gaps(&mut self) {
        loop {
            self.give_back_last_turns();
            self.forget_past_turns();
            let Some(&(_, number)) = self.order.last() else { return };
            let Some(earlier) = self.earlier_turn(&self.tasks[&number]) else { return };
            let (Some(mut task), Some(turn)) = (self.leave(number, false), self.turns.get_mut(&earlier)) else {
                return;
            };
            turn.unused.iter_mut().zip(&task.costs).for_each(|(unused, cost)| *unused -= cost);
            turn.tasks += 1;
            self.order.insert((earlier, number));
            if turn.unused.contains(&0) {
                self.abandoned.remove(&earlier);
            }
            self.to_wake.extend(task.waker.take());
            self.tasks.insert(number, Task { turn: earlier, has_moved: true, ..task });
        }
    }

    /// A limiter refuses a turn while a later one is out, such as that of a task which has reserved
    /// but not yet joined. The turn then stays here, to be used or given back later.
    fn give_back_last_turns(&mut self) {
        while let Some(mut last) = self.turns.last_entry().filter(|last| last.get().tasks == 0) {
            let Turn { holds, unused, .. } = last.get_mut();
            give_back(holds);
            unused.iter_mut().zip(&*holds).for_each(|(unused, hold)| *unused = hold.receipt.cost.min(*unused));
            if holds.iter().any(|hold| hold.receipt.cost > 0) {
                return;
            }
            self.abandoned.remove(&last.remove_entry().0);
        }
    }

    /// A turn whose time has come cannot be handed on: the call would go out too close to the next.
    fn forget_past_turns(&mut self) {
        while let Some(&first) = self.abandoned.first()
            && next_sleep(&self.turns[&first].holds).is_none()
        {
            self.abandoned.remove(&first);
            if self.turns[&first].tasks == 0 {
                self.turns.remove(&first);
            }
        }
    }

    fn earlier_turn(&self, task: &Task) -> Option<TurnId> {
        let fits =
            |turn: &&TurnId| self.turns[*turn].unused.iter().zip(&task.costs).all(|(unused, cost)| unused >= cost);
        self.abandoned.range(..task.turn).take(TRIES).find(fits).copied()
    }
}

/// One task's place in its list. Dropping it before the turn abandons the turn.
pub(super) struct Waiter {
    key: ListKey,
    stripe: usize,
    /// `None` once the turn has come.
    number: Option<u64>,
}

impl Waiter {
    /// Joins the list for `holds`, or gives them back to the caller if no other task could use them.
    pub(super) fn join(mut holds: Vec<Hold>) -> Result<Self, Vec<Hold>> {
        // A turn that has come needs no list. A condition or a place in flight is one task's own.
        let is_charged = |hold: &Hold| hold.receipt.cost > 0;
        if !holds.iter().any(is_charged) || holds.iter().any(|hold| is_charged(hold) != hold.receipt.reserved) {
            return Err(holds);
        }
        holds.retain(is_charged);
        let key = holds.iter().map(|hold| (Arc::as_ptr(&hold.engine).addr(), hold.hash, hold.limit)).collect();
        let stripe = mul_high(holds[0].hash.wrapping_mul(MIX), LISTS.len() as u64) as usize;
        let mut waiter = Self { key, stripe, number: None };
        waiter.number = Some(waiter.with_list(|list| list.join(holds)));
        Ok(waiter)
    }

    /// Ends at the task's turn.
    pub(super) async fn wait(mut self) {
        while let Some(sleep) = self.next_sleep() {
            let mut timer = pin!(tokio::time::sleep(sleep));
            poll_fn(
                |context| if self.has_moved(context.waker()) { Poll::Ready(()) } else { timer.as_mut().poll(context) },
            )
            .await;
        }
    }

    /// `None` once the turn has come, and the task has left the list.
    fn next_sleep(&mut self) -> Option<Duration> {
        let number = self.number?;
        let (sleep, task) = self.with_list(|list| {
            let sleep = next_sleep(&list.turns[&list.tasks[&number].turn].holds);
            (sleep, sleep.is_none().then(|| list.leave(number, true)))
        });
        self.number = self.number.filter(|_| task.is_none());
        sleep
    }

    /// Whether the task has moved to an earlier turn since the last call. If not, a move wakes it.
    fn has_moved(&self, waker: &Waker) -> bool {
        let waker = waker.clone();
        let replaced = self.with_list(|list| {
            let task = list.tasks.get_mut(&self.number?)?;
            Some((std::mem::take(&mut task.has_moved), task.waker.replace(waker)))
        });
        replaced.is_some_and(|(has_moved, _)| has_moved)
    }

    /// Runs `work` under the list's lock. What it returns is dropped outside the lock.
    fn with_list<T>(&self, work: impl FnOnce(&mut WaitList) -> T) -> T {
        let mut lists = LISTS[self.stripe].lock().unwrap_or_else(PoisonError::into_inner);
        let list = match lists.get_mut(&self.key) {
            Some(list) => list,
            None => lists.entry(self.key.clone()).or_default(),
        };
        let outcome = work(list);
        list.fill_gaps();
        let to_wake = std::mem::take(&mut list.to_wake);
        if list.tasks.is_empty() {
            lists.remove(&self.key);
        }
        drop(lists);
        to_wake.into_iter().for_each(Waker::wake);
        outcome
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        if let Some(number) = self.number {
            self.with_list(|list| list.leave(number, false));
        }
    }
}
