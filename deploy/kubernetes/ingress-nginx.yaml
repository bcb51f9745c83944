# An application's Ingress, protected by weirgate. Copy the annotations to your own.
# It works with the controller's defaults, and a denial is then a 403. For 429, see ingress-nginx-429.yaml.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: app
  annotations:
    # Never add auth-cache-key: one verdict would serve many requests.
    nginx.ingress.kubernetes.io/auth-url: http://weirgate.weirgate.svc.cluster.local:8080/check/ingress-nginx
    # weirgate answers with neither, so this keeps a client's own from the application.
    nginx.ingress.kubernetes.io/auth-response-headers: X-User-Id,X-Plan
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
