//! A request's own costs, limits, prefix and choice of rules. Few requests have any, so they are kept apart.

use std::borrow::Cow;

use crate::Quota;
use crate::policy::Request;

/// Values by name, with each name at most once.
type Named<'a, T> = Vec<(Cow<'a, str>, T)>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Extras<'a> {
    pub(super) costs: Named<'a, u64>,
    pub(super) limits: Named<'a, Quota>,
    pub(super) rules: Option<Vec<Cow<'a, str>>>,
    pub(super) except: Vec<Cow<'a, str>>,
    /// The prefix, and whether it is trusted.
    pub(super) mount: (Cow<'a, str>, bool),
}

/// [`Extras`] in the form that a [`Request`] borrows.
pub(in crate::http) struct ExtraLists<'a> {
    costs: Vec<(&'a str, u64)>,
    limits: Vec<(&'a str, Quota)>,
    rules: Option<Vec<&'a str>>,
    except: Vec<&'a str>,
    mount: (&'a str, bool),
}

impl Extras<'_> {
    pub(super) fn lists(&self) -> ExtraLists<'_> {
        ExtraLists {
            costs: self.costs.iter().map(|(unit, cost)| (&**unit, *cost)).collect(),
            limits: self.limits.iter().map(|(rule, quota)| (&**rule, *quota)).collect(),
            rules: self.rules.as_ref().map(|rules| rules.iter().map(|rule| &**rule).collect()),
            except: self.except.iter().map(|rule| &**rule).collect(),
            mount: (&self.mount.0, self.mount.1),
        }
    }

    #[cfg(feature = "redis")]
    pub(super) fn to_static(&self) -> Extras<'static> {
        let own = |name: &Cow<'_, str>| Cow::Owned(name.to_string());
        Extras {
            costs: self.costs.iter().map(|(unit, cost)| (own(unit), *cost)).collect(),
            limits: self.limits.iter().map(|(rule, quota)| (own(rule), *quota)).collect(),
            rules: self.rules.as_ref().map(|rules| rules.iter().map(own).collect()),
            except: self.except.iter().map(own).collect(),
            mount: (own(&self.mount.0), self.mount.1),
        }
    }
}

impl ExtraLists<'_> {
    pub(super) fn add_to<'a>(&'a self, request: Request<'a>) -> Request<'a> {
        let request = request.costs(&self.costs).limits(&self.limits).except_rules(&self.except);
        let request = request.mount(self.mount.0, self.mount.1);
        self.rules.as_ref().map_or(request, |rules| request.rules(rules))
    }
}

/// Gives `name` its value, in place of any that it had.
pub(super) fn put<'a, T>(values: &mut Named<'a, T>, name: Cow<'a, str>, value: T) {
    values.retain(|(other, _)| *other != name);
    values.push((name, value));
}
