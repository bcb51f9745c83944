//! What the verbs mean, wherever the rules are counted. Each scenario runs on a local policy here,
//! and in real Redis in `tests/redis`.

pub mod concurrency;
pub mod costs;
pub mod edits;
pub mod fair;
pub mod limits;
pub mod logins;
pub mod lookups;
pub mod permits;
pub mod released;

use std::time::Duration;

use weirgate::policy::{Config, Decision, Error, ErrorKind, Permit, Policy, Request, Settlement};
use weirgate::{ManualClock, Reason};

pub const MINUTE: Duration = Duration::from_secs(60);
pub const HOUR: Duration = Duration::from_secs(3_600);
pub const DAY: Duration = Duration::from_secs(86_400);

/// 28 February 2028 at 00:00 UTC, in a leap year.
const START: Duration = Duration::from_secs(1_835_308_800);

/// A policy with the verbs.
pub trait Subject: Sized {
    /// Puts `config` in force with no state, on `clock`.
    async fn new(config: Config, clock: ManualClock) -> Self;
    /// This process's side of it.
    fn local(&self) -> &Policy;
    async fn try_check(&self, request: &Request<'_>) -> Result<Decision, Error>;
    async fn peek(&self, request: &Request<'_>) -> Result<Decision, Error>;
    async fn settle(&self, request: &Request<'_>, settlement: &Settlement<'_>) -> Result<(), Error>;
    async fn reset(&self, request: &Request<'_>) -> Result<(), Error>;
    async fn refund(&self, request: &Request<'_>) -> Result<(), Error>;
}

/// Defines a test of each scenario on `$subject`. The calling module must have this one in scope as `scenarios`.
///
/// Given a name as well, it defines one async function of that name, which runs them all in turn.
macro_rules! test_scenarios {
    ($subject:ty $(, $all:ident)?) => {
        scenarios::test_scenarios!($subject $(, $all)?:
            costs::an_estimate_that_was_too_low_is_charged_into_debt
            costs::an_estimate_that_was_too_high_comes_back
            costs::a_request_without_a_cost_is_free_until_nothing_remains
            costs::a_denial_by_one_unit_charges_no_other
            costs::a_refund_is_dropped_once_its_window_has_ended
            costs::a_refund_is_dropped_once_its_rule_has_started_fresh
            costs::a_permit_decides_whose_key_is_paid
            costs::a_later_correction_touches_only_units
            costs::a_plain_cost_can_be_refunded
            logins::only_five_of_forty_guesses_in_flight_pass
            logins::a_success_clears_the_count_and_other_statuses_cost_nothing
            logins::a_lockout_is_not_extended_and_charges_nothing
            logins::a_wait_covers_both_the_lockout_and_the_limit
            logins::a_lockout_holds_across_plans_and_reloads
            logins::a_shadow_rule_locks_out_in_name_only
            logins::eight_right_passwords_at_once_lock_nobody_out
            logins::the_fifth_settled_failure_locks_out
            logins::a_repeated_failure_is_one_failure_and_a_repeated_success_clears_nothing
            logins::a_caller_that_cannot_wait_is_not_locked_out
            logins::every_rule_that_is_exceeded_starts_its_lockout
            logins::a_named_rule_needs_no_path_or_method
            permits::a_permit_settles_once
            permits::a_permit_settles_once_across_a_rollback
            permits::a_permit_is_guarded_while_its_place_can_be_held_and_no_longer
            permits::a_permit_from_before_a_reset_gives_nothing_back
            permits::a_correction_is_no_repeat_and_minds_a_reset
            permits::a_permit_brings_its_plan_and_its_limit
            permits::what_a_reload_has_removed_is_skipped
            permits::a_permit_settles_once_after_its_rule_has_changed_shape
            permits::a_permit_of_the_last_release_settles_beside_its_request
            limits::the_first_limit_that_is_given_applies
            limits::a_raised_limit_counts_what_was_used
            limits::a_cut_limit_locks_out_for_one_period_at_most
            limits::a_month_turns_on_the_first
            edits::usage_outlasts_the_first_override_and_the_last
            edits::plans_are_summed_once_however_often_the_shape_changes
            edits::carried_usage_refills_as_if_nothing_had_been_edited
            edits::a_permit_from_before_the_edit_settles
            edits::a_permit_from_before_a_reset_in_the_other_shape_gives_nothing_back
            edits::settled_failures_are_carried_and_reset_in_both_shapes
            edits::places_from_before_the_edit_stay_taken_and_come_back
            edits::a_limit_beyond_the_range_of_its_table_keeps_the_usage
            concurrency::five_places_admit_five
            concurrency::a_place_needs_its_permit
            concurrency::places_that_are_never_given_back_expire
            concurrency::a_denial_by_another_rule_takes_no_place
            concurrency::plans_have_their_own_places
            fair::a_flooder_is_cut_where_a_bare_limiter_cuts_it_and_then_charges_nothing
            fair::a_request_that_costs_nothing_is_never_cut
            fair::a_faster_limit_makes_no_light_client_heavy
            fair::weights_and_costs_give_the_shares_of_a_bare_limiter
            fair::a_client_is_its_key_or_its_address_within_one_bucket
            fair::places_are_shared_and_come_back_once
            fair::what_is_settled_counts_towards_the_share
            fair::a_shadow_rule_cuts_in_name_only
            fair::what_a_shadow_cuts_takes_no_place_after_an_edit
            fair::a_denial_by_another_rule_is_no_part_of_a_share
            fair::a_share_outlasts_a_reload_but_not_a_reset
            lookups::a_peek_shows_every_rule_and_changes_nothing
            lookups::a_reset_needs_only_the_key
            lookups::a_bad_request_changes_nothing
            lookups::only_the_named_rules_apply
            lookups::a_caller_that_cannot_settle_skips_those_rules
            lookups::a_delay_that_is_too_long_takes_no_turn
        );
    };
    ($subject:ty, $all:ident: $($module:ident::$name:ident)*) => {
        async fn $all() {
            $(Box::pin(scenarios::$module::$name::<$subject>()).await;)*
        }
    };
    ($subject:ty: $($module:ident::$name:ident)*) => {$(
        #[tokio::test]
        async fn $name() {
            scenarios::$module::$name::<$subject>().await;
        }
    )*};
}
pub(crate) use test_scenarios;

/// A subject and its clock.
struct Rig<S> {
    policy: S,
    clock: ManualClock,
}

/// `rules` are inline tables without their braces.
fn config(rules: &[&str]) -> Config {
    let rules: Vec<_> = rules.iter().map(|rule| format!("{{ max_keys = 100, {rule} }}")).collect();
    format!("rule = [{}]", rules.join(", ")).parse().unwrap()
}

fn user(name: &str) -> Request<'_> {
    Request::new().user(name)
}

#[track_caller]
fn assert_error<T: std::fmt::Debug>(result: Result<T, Error>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{:?}: {error}", error.kind());
}

impl<S: Subject> Rig<S> {
    async fn new(rules: &[&str]) -> Self {
        let clock = ManualClock::at(START);
        Self { policy: S::new(config(rules), clock.clone()).await, clock }
    }

    fn reload(&self, rules: &[&str]) -> String {
        self.policy.local().reload(config(rules)).unwrap().to_string()
    }

    async fn check(&self, request: &Request<'_>) -> Decision {
        self.policy.try_check(request).await.unwrap()
    }

    /// How many of `times` checks are admitted.
    async fn admitted(&self, request: &Request<'_>, times: usize) -> usize {
        let mut admitted = 0;
        for _ in 0..times {
            admitted += usize::from(self.check(request).await.verdict().is_allowed());
        }
        admitted
    }

    /// The permit of a check that must be admitted, after a trip through its text.
    async fn admit(&self, request: &Request<'_>) -> Permit {
        let decision = self.check(request).await;
        decision.permit().unwrap_or_else(|| panic!("no permit: {decision:?}")).to_string().parse().unwrap()
    }

    /// The reason and the wait of a check that must be denied.
    async fn denial(&self, request: &Request<'_>) -> (Reason, Duration) {
        let denied = self.check(request).await.verdict().denied().expect("a denial");
        (denied.reason(), denied.retry_after().unwrap())
    }

    async fn settle(&self, request: &Request<'_>, settlement: Settlement<'_>) {
        self.policy.settle(request, &settlement).await.unwrap();
    }

    /// What remains under each rule.
    async fn remaining(&self, request: &Request<'_>) -> Vec<u64> {
        self.policy.peek(request).await.unwrap().rules().iter().map(|rule| rule.remaining().unwrap()).collect()
    }
}
