# A patch for the Deployment of the gateway that istio.yaml selects. It restarts the gateway's pods.
#
# Istio leaves out most of Envoy's counters. This keeps the one that the alert WeirgateUnchecked needs.
# It replaces the gateway's proxyStatsMatcher.inclusionSuffixes. If you use that list, add to it instead.
spec:
  template:
    metadata:
      annotations:
        sidecar.istio.io/statsInclusionSuffixes: ratelimit.failure_mode_allowed
