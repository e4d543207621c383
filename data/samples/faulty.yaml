# What `workbench run suggest` reads by default. Each of its four faults is marked.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rota
  namespace: bakery
spec: # has no selector
  replicas: 2
  template:
    metadata:
      labels:
        app: rota
    spec:
      containers:
      - name: rota
        image: example.org/bakery/rota:1.4
        ports:
        - containerPrt: 8080 # a typo
        resources:
          requests:
            cpu: 100m
            memory: 64Mi
        limits: # belongs under resources
          memory: 128Mi
---
apiVersion: v1
kind: Service
metadata:
  name: rota
  namespace: bakery
spec:
  selector:
    app: rota
  ports:
  - targetPort: 8080 # has no port
