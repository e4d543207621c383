apiVersion: v1
kind: Namespace
metadata:
  name: orchard
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: weather
  namespace: orchard
  labels:
    app: weather
spec:
  replicas: 1
  selector:
    matchLabels:
      app: weather
  template:
    metadata:
      labels:
        app: weather
    spec:
      containers:
      - name: weather
        image: example.org/orchard/weather:1.7
        args:
        - --site=orchard
        ports:
        - containerPort: 8000
        env:
        - name: LOG_LEVEL
          value: info
        - name: ORCHARD_TOKEN
          valueFrom:
            secretKeyRef:
              name: orchard-token
              key: token
        resources:
          requests:
            cpu: 100m
            memory: 64Mi
          limits:
            memory: 128Mi
        readinessProbe:
          httpGet:
            path: /ready
            port: 8000
          periodSeconds: 5
---
apiVersion: v1
kind: Service
metadata:
  name: weather
  namespace: orchard
  labels:
    app: weather
spec:
  type: LoadBalancer
  selector:
    app: weather
  ports:
  - port: 80
    targetPort: 8000
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: valves
  namespace: orchard
data:
  language: en
  valves.retries: '3'
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: valves
  namespace: orchard
  labels:
    app: valves
spec:
  replicas: 2
  selector:
    matchLabels:
      app: valves
  template:
    metadata:
      labels:
        app: valves
    spec:
      containers:
      - name: valves
        image: example.org/orchard/valves:2.6
        ports:
        - containerPort: 5020
          name: main
        resources:
          requests:
            cpu: 200m
            memory: 128Mi
          limits:
            memory: 256Mi
        volumeMounts:
        - name: settings
          mountPath: /etc/valves
      volumes:
      - name: settings
        configMap:
          name: valves
---
apiVersion: v1
kind: Service
metadata:
  name: valves
  namespace: orchard
spec:
  selector:
    app: valves
  ports:
  - port: 80
    targetPort: 5020
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: harvest-db
  namespace: orchard
spec:
  accessModes:
  - ReadWriteOnce
  resources:
    requests:
      storage: 4Gi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: harvest-db
  namespace: orchard
  labels:
    app: harvest-db
spec:
  replicas: 3
  selector:
    matchLabels:
      app: harvest-db
  template:
    metadata:
      labels:
        app: harvest-db
    spec:
      containers:
      - name: harvest-db
        image: example.org/orchard/harvest-db:3.10
        ports:
        - containerPort: 5432
        env:
        - name: LOG_LEVEL
          value: info
        - name: ORCHARD_TOKEN
          valueFrom:
            secretKeyRef:
              name: orchard-token
              key: token
        resources:
          requests:
            cpu: 300m
            memory: 192Mi
          limits:
            memory: 384Mi
        volumeMounts:
        - name: data
          mountPath: /var/lib/harvest-db
      volumes:
      - name: data
        persistentVolumeClaim:
          claimName: harvest-db
---
apiVersion: v1
kind: Service
metadata:
  name: harvest-db
  namespace: orchard
  labels:
    app: harvest-db
spec:
  selector:
    app: harvest-db
  ports:
  - port: 5432
    targetPort: 5432
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: map
  namespace: orchard
  labels:
    app: map
spec:
  replicas: 1
  selector:
    matchLabels:
      app: map
  template:
    metadata:
      labels:
        app: map
    spec:
      containers:
      - name: map
        image: example.org/orchard/map:1.3
        ports:
        - containerPort: 80
          name: main
        resources:
          requests:
            cpu: 400m
            memory: 256Mi
          limits:
            memory: 512Mi
        readinessProbe:
          httpGet:
            path: /ready
            port: 80
          periodSeconds: 10
---
apiVersion: v1
kind: Service
metadata:
  name: map
  namespace: orchard
spec:
  selector:
    app: map
  ports:
  - port: 80
    targetPort: 80
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: frost-alert
  namespace: orchard
spec:
  schedule: 11 5 * * *
  jobTemplate:
    spec:
      backoffLimit: 2
      template:
        spec:
          restartPolicy: OnFailure
          containers:
          - name: frost-alert
            image: example.org/orchard/frost-alert:2.11
            args:
            - --site=orchard
---
apiVersion: batch/v1
kind: Job
metadata:
  name: import-trees
  namespace: orchard
spec:
  backoffLimit: 2
  template:
    spec:
      restartPolicy: OnFailure
      containers:
      - name: import-trees
        image: example.org/orchard/import-trees:3.12
        env:
        - name: LOG_LEVEL
          value: info
