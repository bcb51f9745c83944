# An application's Ingress, protected by weirgate. Copy the annotations to your own.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: app
  annotations:
    # Never add auth-cache-key: one verdict would serve many requests.
    nginx.ingress.kubernetes.io/auth-url: http://weirgate.weirgate.svc.cluster.local:8080/check/nginx

    # These two turn a denial from 403 into 429 with Retry-After. Remove them if your controller
    # does not allow snippets.
    nginx.ingress.kubernetes.io/configuration-snippet: |
      auth_request_set $weirgate_retry $upstream_http_retry_after;
      auth_request_set $weirgate_reason $upstream_http_weirgate_reason;
      error_page 403 = @weirgate_denied;
    nginx.ingress.kubernetes.io/server-snippet: |
      location @weirgate_denied {
          add_header Retry-After $weirgate_retry always;
          if ($weirgate_reason = unavailable) { return 503; }
          if ($weirgate_retry) { return 429; }
          return 403;
      }
spec:
  ingressClassName: nginx
  rules:
    - host: app.example.com
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: app
                port: { number: 80 }
