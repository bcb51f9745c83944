//! A request's own costs, limits and choice of rules. Few requests have any, so they are kept apart.

use std::borrow::Cow;

use crate::Quota;
use crate::policy::Request;

/// Values by name, with each name at most once.
type Named<'a, T> = Vec<(Cow<'a, str>, T)>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Terms<'a> {
    pub(super) costs: Named<'a, u64>,
    pub(super) limits: Named<'a, Quota>,
    pub(super) rules: Option<Vec<Cow<'a, str>>>,
}

/// [`Terms`] in the form that a [`Request`] borrows.
pub(in crate::http) struct TermLists<'a> {
    costs: Vec<(&'a str, u64)>,
    limits: Vec<(&'a str, Quota)>,
    rules: Option<Vec<&'a str>>,
}

impl Terms<'_> {
    pub(super) fn lists(&self) -> TermLists<'_> {
        TermLists {
            costs: self.costs.iter().map(|(unit, cost)| (&**unit, *cost)).collect(),
            limits: self.limits.iter().map(|(rule, quota)| (&**rule, *quota)).collect(),
            rules: self.rules.as_ref().map(|rules| rules.iter().map(|rule| &**rule).collect()),
        }
    }

    #[cfg(feature = "redis")]
    pub(super) fn to_static(&self) -> Terms<'static> {
        let own = |name: &Cow<'_, str>| Cow::Owned(name.to_string());
        Terms {
            costs: self.costs.iter().map(|(unit, cost)| (own(unit), *cost)).collect(),
            limits: self.limits.iter().map(|(rule, quota)| (own(rule), *quota)).collect(),
            rules: self.rules.as_ref().map(|rules| rules.iter().map(own).collect()),
        }
    }
}

impl TermLists<'_> {
    pub(super) fn add_to<'a>(&'a self, request: Request<'a>) -> Request<'a> {
        let request = request.costs(&self.costs).limits(&self.limits);
        self.rules.as_ref().map_or(request, |rules| request.rules(rules))
    }
}

/// Gives `name` its value, in place of any that it had.
pub(super) fn put<'a, T>(values: &mut Named<'a, T>, name: Cow<'a, str>, value: T) {
    values.retain(|(other, _)| *other != name);
    values.push((name, value));
}
