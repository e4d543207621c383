apiVersion: v1
kind: Namespace
metadata:
  name: library
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: catalogue
  namespace: library
  labels:
    app: catalogue
spec:
  replicas: 1
  selector:
    matchLabels:
      app: catalogue
  template:
    metadata:
      labels:
        app: catalogue
    spec:
      containers:
      - name: catalogue
        image: example.org/library/catalogue:1.9
        ports:
        - containerPort: 8080
        env:
        - name: LOG_LEVEL
          value: info
        - name: LIBRARY_TOKEN
          valueFrom:
            secretKeyRef:
              name: library-token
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
---
apiVersion: v1
kind: Service
metadata:
  name: catalogue
  namespace: library
  labels:
    app: catalogue
spec:
  type: LoadBalancer
  selector:
    app: catalogue
  ports:
  - port: 80
    targetPort: 8080
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: loans
  namespace: library
data:
  language: en
  loans.retries: '3'
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: loans
  namespace: library
  labels:
    app: loans
spec:
  replicas: 2
  selector:
    matchLabels:
      app: loans
  template:
    metadata:
      labels:
        app: loans
    spec:
      containers:
      - name: loans
        image: example.org/library/loans:2.5
        ports:
        - containerPort: 8081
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
        volumeMounts:
        - name: settings
          mountPath: /etc/loans
      volumes:
      - name: settings
        configMap:
          name: loans
---
apiVersion: v1
kind: Service
metadata:
  name: loans
  namespace: library
spec:
  selector:
    app: loans
  ports:
  - port: 80
    targetPort: 8081
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: search
  namespace: library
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
  name: search
  namespace: library
  labels:
    app: search
spec:
  replicas: 3
  selector:
    matchLabels:
      app: search
  template:
    metadata:
      labels:
        app: search
    spec:
      containers:
      - name: search
        image: example.org/library/search:3.6
        ports:
        - containerPort: 9200
        resources:
          requests:
            cpu: 300m
            memory: 192Mi
          limits:
            memory: 384Mi
        readinessProbe:
          httpGet:
            path: /ready
            port: 9200
          periodSeconds: 5
        volumeMounts:
        - name: data
          mountPath: /var/lib/search
      volumes:
      - name: data
        persistentVolumeClaim:
          claimName: search
---
apiVersion: v1
kind: Service
metadata:
  name: search
  namespace: library
  labels:
    app: search
spec:
  selector:
    app: search
  ports:
  - port: 9200
    targetPort: 9200
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: covers
  namespace: library
  labels:
    app: covers
spec:
  replicas: 1
  selector:
    matchLabels:
      app: covers
  template:
    metadata:
      labels:
        app: covers
    spec:
      containers:
      - name: covers
        image: example.org/library/covers:1.6
        args:
        - --site=library
        - --verbose
        ports:
        - containerPort: 3000
          name: main
        readinessProbe:
          httpGet:
            path: /ready
            port: 3000
          periodSeconds: 10
---
apiVersion: v1
kind: Service
metadata:
  name: covers
  namespace: library
spec:
  selector:
    app: covers
  ports:
  - port: 3000
    targetPort: 3000
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: reminders
  namespace: library
spec:
  schedule: 9 5 * * *
  jobTemplate:
    spec:
      backoffLimit: 2
      template:
        spec:
          restartPolicy: OnFailure
          containers:
          - name: reminders
            image: example.org/library/reminders:2.9
            env:
            - name: LOG_LEVEL
              value: info
            - name: LIBRARY_TOKEN
              valueFrom:
                secretKeyRef:
                  name: library-token
                  key: token
---
apiVersion: batch/v1
kind: Job
metadata:
  name: reindex
  namespace: library
spec:
  backoffLimit: 2
  template:
    spec:
      restartPolicy: OnFailure
      containers:
      - name: reindex
        image: example.org/library/reindex:3.7
        args:
        - --site=library
        - --verbose
