//! The pacer, and tasks that give up waiting.

use weirgate::{ErrorKind, Pacer, Reason};

use super::*;

const FOREVER: Duration = Duration::MAX;

fn pacer(quota: Quota) -> (Pacer, ManualClock) {
    let clock = ManualClock::new();
    (Pacer::with_clock(quota, clock.clone()).unwrap(), clock)
}

#[test]
fn a_pause_denies_until_it_ends_and_overlapping_pauses_do_not_add_up() {
    for quota in every_algorithm(2, seconds(2.0)) {
        let clock = ManualClock::new();
        let pacer = match Pacer::with_clock(quota, clock.clone()) {
            Ok(pacer) => pacer,
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::Mismatch);
                assert!(matches!(quota.algorithm(), Algorithm::FixedWindow | Algorithm::SlidingWindow));
                continue;
            }
        };
        pacer.check(1).unwrap();
        pacer.pause(seconds(10.0));
        clock.set(seconds(4.0));
        pacer.clone().pause(seconds(1.0));
        assert_eq!(pacer.check(1).unwrap_err().retry_after(), Some(seconds(6.0)));
        assert_eq!(pacer.check(3).unwrap_err().reason(), Reason::NeverFits);
        pacer.pause(seconds(8.0));
        assert_eq!(
            (pacer.paused_for(), pacer.wait(1, seconds(7.0)).unwrap_err().reason()),
            (seconds(8.0), Reason::TooFast)
        );
        clock.set(seconds(12.0));
        assert_eq!(letters([1, 1].map(|cost| pacer.check(cost))), "AD", "nothing refills: {quota:?}");
        pacer.pause(FOREVER);
        assert!(pacer.wait(1, seconds(1e9)).is_err());
    }
}

#[test]
fn a_wait_above_the_burst_goes_once_all_of_it_is_earned() {
    let (bytes, clock) = pacer(Quota::per_second(1_000).burst(100));
    assert_eq!(bytes.wait(2_100, seconds(1.9)).unwrap_err().retry_after(), Some(seconds(2.0)));
    assert_eq!(bytes.reserve(2_100, seconds(2.0)).unwrap().delay(), seconds(2.0));
    bytes.reserve(5_000, FOREVER).unwrap().cancel();
    bytes.pause(seconds(10.0));
    assert_eq!(bytes.wait(1_000, seconds(1.0)).unwrap_err().retry_after(), Some(seconds(13.0)));
    assert_eq!(bytes.reserve(1_000, seconds(13.0)).unwrap().delay(), seconds(13.0));
    assert!(bytes.reserve(u64::MAX, FOREVER).is_err());
    clock.set(seconds(13.1));
    assert_eq!(letters([100, 1].map(|cost| bytes.check(cost))), "AD");

    for quota in [Quota::per_second(0), quota("5/s", Algorithm::SlidingLog)] {
        assert_eq!(pacer(quota).0.wait(6, FOREVER).unwrap_err().reason(), Reason::NeverFits);
    }
}

#[test]
fn a_pause_holds_a_blocked_thread() {
    let (pacer, clock) = pacer(Quota::per_second(1));
    let turn = pacer.reserve(1, FOREVER).unwrap();
    pacer.pause(seconds(5.0));
    let waiter = std::thread::spawn(|| turn.wait());
    clock.set(seconds(4.9));
    std::thread::sleep(seconds(0.05));
    assert!(!waiter.is_finished());
    clock.set(seconds(5.0));
    waiter.join().unwrap();
}

#[cfg(feature = "tokio")]
mod tasks {
    use std::sync::{Arc, Mutex};

    use tokio::time::{sleep, timeout};
    use weirgate::reserve_all;

    use super::*;

    /// The millisecond and the label of each call that has gone out.
    type Calls = Arc<Mutex<Vec<(u64, u64)>>>;

    /// Moves tokio's paused clock and the limiter's on together, a millisecond at a time.
    async fn pass(clock: &ManualClock, millis: u64) {
        for _ in 0..millis {
            clock.advance(Duration::from_millis(1));
            sleep(Duration::from_millis(1)).await;
        }
    }

    fn call(calls: &Calls, clock: &ManualClock, label: u64, patience: Duration, turn: impl Future + Send + 'static) {
        let (calls, clock) = (Arc::clone(calls), clock.clone());
        tokio::spawn(async move {
            if timeout(patience, turn).await.is_ok() {
                calls.lock().unwrap().push((clock.now().as_millis() as u64, label));
            }
        });
    }

    /// Every 50 ms a task asks for a turn and gives up after a second. Gives the units of each second.
    async fn impatient_tasks(quota: Quota, also: Option<Quota>, cost: impl Fn(u64) -> u64) -> Vec<u64> {
        let (builder, clock) = on_manual_clock(quota);
        let limiter = builder.build().unwrap();
        let other = also.map(|quota| on_manual_clock(quota).0.clock(clock.clone()).build().unwrap());
        let calls = Calls::default();
        for task in 0..100 {
            let limiters = [Some(&limiter), other.as_ref()];
            let mut claims: Vec<_> = limiters.into_iter().flatten().map(|it| it.claim(&0, cost(task))).collect();
            call(
                &calls,
                &clock,
                cost(task),
                seconds(1.0),
                reserve_all(&mut claims, seconds(60.0)).unwrap().wait_async(),
            );
            pass(&clock, 50).await;
        }
        let calls = calls.lock().unwrap();
        // A call is seen up to 2 ms after its turn.
        for (first, (from, _)) in calls.iter().enumerate() {
            let mut units = 0;
            for (to, cost) in &calls[first..] {
                units += cost;
                let earned = (to - from + 2) * quota.count() / quota.period().as_millis() as u64;
                assert!(units <= quota.capacity() + earned, "{units} from {from} to {to} ms under {quota:?}");
            }
        }
        (0..5).map(|second| calls.iter().filter(|call| call.0 / 1_000 == second).map(|call| call.1).sum()).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn abandoned_turns_starve_nobody() {
        let paced = Quota::per_second(10).burst(1);
        let window = |algorithm| Quota::new(1, seconds(0.1)).with_algorithm(algorithm);
        for (quota, also) in [
            (paced, None),
            (Quota::per_second(10).queue(0), None),
            (window(Algorithm::FixedWindow), None),
            (window(Algorithm::SlidingLog), None),
            (paced, Some(Quota::per_second(12).burst(1))),
        ] {
            let each_second = impatient_tasks(quota, also, |_| 1).await;
            assert!(each_second.iter().all(|calls| (9..=10).contains(calls)), "{quota:?}: {each_second:?}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn tasks_of_several_sizes_share_abandoned_turns() {
        let each_second = impatient_tasks(Quota::per_second(50).burst(9), None, |task| 1 + task * 7 % 9).await;
        assert!(each_second.iter().all(|units| *units >= 35), "{each_second:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn the_last_task_is_woken_for_an_abandoned_turn_and_its_own_goes_back() {
        let limiter = Limiter::new(Quota::per_hour(1));
        limiter.check(&0).unwrap();
        let turn = || Box::pin(limiter.wait_async(&0, 1, FOREVER));
        let hours = || limiter.peek(&0, 1).unwrap_err().retry_after().unwrap().as_secs().div_ceil(3_600);
        let (first, second, mut third) = (turn(), turn(), turn());

        struct Flag(std::sync::atomic::AtomicBool);
        impl std::task::Wake for Flag {
            fn wake(self: Arc<Self>) {
                self.0.store(true, std::sync::atomic::Ordering::SeqCst);
            }
        }
        let woken = Arc::new(Flag(false.into()));
        assert!(third.as_mut().poll(&mut std::task::Context::from_waker(&Arc::clone(&woken).into())).is_pending());
        drop(first);
        assert_eq!((woken.0.load(std::sync::atomic::Ordering::SeqCst), hours()), (true, 3));
        drop((third, second));
        assert_eq!(hours(), 1);
    }

    #[test]
    fn a_turn_that_is_abandoned_while_another_task_is_joining_is_not_lost() {
        let (limiter, _) = bucket("1/s");
        limiter.check(&0).unwrap();
        let turn = || limiter.reserve(&0, 1, FOREVER).unwrap();
        let (first, second, joining) = (turn().wait_async(), turn().wait_async(), turn());
        drop(second);
        let joined = joining.wait_async();
        assert_eq!(limiter.check(&0).unwrap_err().retry_after(), Some(seconds(3.0)));
        drop((first, joined));
        assert_eq!(limiter.check(&0).unwrap_err().retry_after(), Some(seconds(1.0)));
    }

    #[tokio::test(start_paused = true)]
    async fn a_pause_holds_those_already_waiting_and_keeps_their_order_and_spacing() {
        let (pacer, clock) = pacer(Quota::per_second(10).burst(1));
        let calls = Calls::default();
        (0..20).for_each(|task| call(&calls, &clock, task, seconds(60.0), pacer.wait_async(1, seconds(2.0))));
        pass(&clock, 350).await;
        pacer.pause(seconds(2.0));
        pass(&clock, 4_000).await;
        let calls: Vec<_> = calls.lock().unwrap().iter().map(|(millis, task)| (millis / 10 * 10, *task)).collect();
        assert_eq!(
            calls,
            (0..20).map(|task| (task * 100 + if task < 4 { 0 } else { 2_000 }, task)).collect::<Vec<_>>()
        );
    }
}
