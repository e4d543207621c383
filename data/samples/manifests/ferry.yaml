apiVersion: v1
kind: Namespace
metadata:
  name: ferry
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: timetable
  namespace: ferry
data:
  language: en
  timetable.retries: '3'
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: timetable
  namespace: ferry
  labels:
    app.kubernetes.io/name: timetable
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: timetable
  template:
    metadata:
      labels:
        app.kubernetes.io/name: timetable
    spec:
      containers:
      - name: timetable
        image: example.org/ferry/timetable:1.9
        ports:
        - containerPort: 8080
        env:
        - name: LOG_LEVEL
          value: info
        - name: FERRY_TOKEN
          valueFrom:
            secretKeyRef:
              name: ferry-token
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
            port: 8080
          periodSeconds: 5
        volumeMounts:
        - name: settings
          mountPath: /etc/timetable
      volumes:
      - name: settings
        configMap:
          name: timetable
---
apiVersion: v1
kind: Service
metadata:
  name: timetable
  namespace: ferry
  labels:
    app.kubernetes.io/name: timetable
spec:
  type: LoadBalancer
  selector:
    app.kubernetes.io/name: timetable
  ports:
  - port: 80
    targetPort: 8080
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tickets
  namespace: ferry
  labels:
    app.kubernetes.io/name: tickets
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: tickets
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tickets
    spec:
      containers:
      - name: tickets
        image: example.org/ferry/tickets:2.7
        ports:
        - containerPort: 8443
          name: main
        env:
        - name: LOG_LEVEL
          value: info
        resources:
          requests:
            cpu: 200m
            memory: 128Mi
          limits:
            memory: 256Mi
        readinessProbe:
          httpGet:
            path: /ready
            port: 8443
          periodSeconds: 10
---
apiVersion: v1
kind: Service
metadata:
  name: tickets
  namespace: ferry
spec:
  selector:
    app.kubernetes.io/name: tickets
  ports:
  - port: 80
    targetPort: 8443
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tides
  namespace: ferry
  labels:
    app.kubernetes.io/name: tides
spec:
  replicas: 3
  selector:
    matchLabels:
      app.kubernetes.io/name: tides
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tides
    spec:
      containers:
      - name: tides
        image: example.org/ferry/tides:3.5
        args:
        - --site=ferry
        ports:
        - containerPort: 7000
        resources:
          requests:
            cpu: 300m
            memory: 192Mi
          limits:
            memory: 384Mi
---
apiVersion: v1
kind: Service
metadata:
  name: tides
  namespace: ferry
  labels:
    app.kubernetes.io/name: tides
spec:
  selector:
    app.kubernetes.io/name: tides
  ports:
  - port: 7000
    targetPort: 7000
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: cache
  namespace: ferry
spec:
  accessModes:
  - ReadWriteOnce
  resources:
    requests:
      storage: 6Gi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: cache
  namespace: ferry
  labels:
    app.kubernetes.io/name: cache
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: cache
  template:
    metadata:
      labels:
        app.kubernetes.io/name: cache
    spec:
      containers:
      - name: cache
        image: example.org/ferry/cache:1.5
        args:
        - --site=ferry
        - --verbose
        ports:
        - containerPort: 6379
          name: main
        resources:
          requests:
            cpu: 400m
            memory: 256Mi
          limits:
            memory: 512Mi
        volumeMounts:
        - name: data
          mountPath: /var/lib/cache
      volumes:
      - name: data
        persistentVolumeClaim:
          claimName: cache
---
apiVersion: v1
kind: Service
metadata:
  name: cache
  namespace: ferry
spec:
  selector:
    app.kubernetes.io/name: cache
  ports:
  - port: 6379
    targetPort: 6379
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: nightly-totals
  namespace: ferry
spec:
  schedule: 14 5 * * *
  jobTemplate:
    spec:
      backoffLimit: 2
      template:
        spec:
          restartPolicy: OnFailure
          containers:
          - name: nightly-totals
            image: example.org/ferry/nightly-totals:2.14
            args:
            - --site=ferry
            env:
            - name: LOG_LEVEL
              value: info
            - name: FERRY_TOKEN
              valueFrom:
                secretKeyRef:
                  name: ferry-token
                  key: token
---
apiVersion: batch/v1
kind: Job
metadata:
  name: migrate
  namespace: ferry
spec:
  backoffLimit: 2
  template:
    spec:
      restartPolicy: OnFailure
      containers:
      - name: migrate
        image: example.org/ferry/migrate:3.7
        env:
        - name: LOG_LEVEL
          value: info
