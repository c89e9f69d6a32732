; The one handler through which XLA calls every kernel. ffi.py loads it.

; XLA's structures, from xla/ffi/api/c_api.h. Each begins with its size and its extensions.
%List = type { i64, ptr, i64, ptr, ptr }                 ; size, types, items
%Attrs = type { i64, ptr, i64, ptr, ptr, ptr }           ; size, types, names, items
%Frame = type { i64, ptr, ptr, ptr, i32, %List, %List, %Attrs, ptr }
                                                         ; api, context, stage, args, rets, attrs, future
%Buffer = type { i64, ptr, i32, ptr }                    ; dtype, data
%Version = type { i64, ptr, i32, i32 }                   ; major, minor
%Api = type { i64, ptr, %Version, ptr, [16 x ptr] }      ; version, internals, functions
%Extension = type { i64, i32, ptr, ptr }                 ; type, next, metadata
%Metadata = type { i64, %Version, i32, i64 }             ; version, traits, type of the state
%StateArgs = type { i64, ptr, ptr, i32, ptr, ptr }       ; context, stage, type, state
%ErrorArgs = type { i64, ptr, ptr, i32 }                 ; message, code
%Args = type { i64, ptr, ptr, ptr, ptr }                 ; up to three pointers

; What an executable holds for one call of a kernel. ffi.py fills it in.
%Site = type {
  i64,        ; 0: set once the executable is gone
  ptr,        ; 1: the kernel
  i64,        ; 2: the bytes of a thread's arena
  i64,        ; 3: threads
  i64,        ; 4: the table's bytes
  i64,        ; 5: the table's word that has the first address
  i64,        ; 6: the words from one address to the next
  [0 x i64]   ; 7: the table, without addresses
}

; One execution. It is on the heap, since a helper may start after the others have finished.
%Job = type {
  i64,        ; 0: the threads that still refer to it
  i64,        ; 1: the threads at work; once it is 0, none may join
  i64,        ; 2: the threads that had the memory to work
  ptr,        ; 3: its site
  ptr,        ; 4: XLA's functions
  ptr,        ; 5: its future
  ptr,        ; 6: its stop flag
  [32 x i64], ; 7: the next item, in the middle, so that it has a cache line to itself
  [0 x i64]   ; 8: the table
}

@state_type = global i64 0
@state_info = global { i64, ptr, ptr } { i64 24, ptr null, ptr @release }
@find_site = global ptr null

@missing = private constant [50 x i8] c"tdl: this process has not compiled the kernel yet\00"
@interrupted = private constant [35 x i8] c"tdl: the kernel was stopped by ^C.\00"
@exhausted = private constant [34 x i8] c"tdl: out of memory for the kernel\00"

declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @sigaction(i32, ptr, ptr)
declare i64 @write(i32, ptr, i64)
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)


; XLA's functions, by their places in XLA_FFI_Api.

define private ptr @xla(ptr %api, i64 %index, ptr %args) {
  %at = getelementptr %Api, ptr %api, i64 0, i32 4, i64 %index
  %function = load ptr, ptr %at
  %error = call ptr %function(ptr %args)
  ret ptr %error
}

; For those that take only pointers. Gives the error, and the first pointer as XLA left it.
define private { ptr, ptr } @xla_with(ptr %api, i64 %index, ptr %a, ptr %b, ptr %c, i64 %size) {
  %args = alloca %Args
  %v0 = insertvalue %Args zeroinitializer, i64 %size, 0
  %v1 = insertvalue %Args %v0, ptr %a, 2
  %v2 = insertvalue %Args %v1, ptr %b, 3
  %v3 = insertvalue %Args %v2, ptr %c, 4
  store %Args %v3, ptr %args
  %error = call ptr @xla(ptr %api, i64 %index, ptr %args)
  %first.at = getelementptr %Args, ptr %args, i64 0, i32 2
  %first = load ptr, ptr %first.at
  %r0 = insertvalue { ptr, ptr } poison, ptr %error, 0
  %r1 = insertvalue { ptr, ptr } %r0, ptr %first, 1
  ret { ptr, ptr } %r1
}

define private ptr @error(ptr %api, i32 %code, ptr %message) {
  %args = alloca %ErrorArgs
  %v0 = insertvalue %ErrorArgs { i64 28, ptr null, ptr null, i32 0 }, ptr %message, 2
  %v1 = insertvalue %ErrorArgs %v0, i32 %code, 3
  store %ErrorArgs %v1, ptr %args
  %error = call ptr @xla(ptr %api, i64 0, ptr %args)  ; Error_Create
  ret ptr %error
}

; State_Set (7) or State_Get (8), of the state that belongs to the executable.
define private { ptr, ptr } @state(%Frame %frame, i64 %index, ptr %site) {
  %api = extractvalue %Frame %frame, 2
  %context = extractvalue %Frame %frame, 3
  %args = alloca %StateArgs
  %v0 = insertvalue %StateArgs { i64 48, ptr null, ptr null, i32 0, ptr @state_type, ptr null }, ptr %context, 2
  %v1 = insertvalue %StateArgs %v0, ptr %site, 5
  store %StateArgs %v1, ptr %args
  %error = call ptr @xla(ptr %api, i64 %index, ptr %args)
  %state.at = getelementptr %StateArgs, ptr %args, i64 0, i32 5
  %state = load ptr, ptr %state.at
  %r0 = insertvalue { ptr, ptr } poison, ptr %error, 0
  %r1 = insertvalue { ptr, ptr } %r0, ptr %state, 1
  ret { ptr, ptr } %r1
}

; Whether XLA only asks which version of its API this is written for. If so, it is answered.
define private i1 @describes(%Frame %frame) {
  %extension = extractvalue %Frame %frame, 1
  %extended = icmp ne ptr %extension, null
  br i1 %extended, label %look, label %no
look:
  %fields = load %Extension, ptr %extension
  %type = extractvalue %Extension %fields, 1
  %asks = icmp eq i32 %type, 1
  br i1 %asks, label %answer, label %no
answer:
  %metadata = extractvalue %Extension %fields, 3
  %state_type = load i64, ptr @state_type
  %old = load %Metadata, ptr %metadata
  %v0 = insertvalue %Metadata %old, %Version { i64 24, ptr null, i32 0, i32 3 }, 1
  %v1 = insertvalue %Metadata %v0, i32 0, 2
  %v2 = insertvalue %Metadata %v1, i64 %state_type, 3
  store %Metadata %v2, ptr %metadata
  ret i1 true
no:
  ret i1 false
}


; An executable's life.

define ptr @instantiate(ptr %frame.at) {
  %frame = load %Frame, ptr %frame.at
  %described = call i1 @describes(%Frame %frame)
  br i1 %described, label %done, label %find
done:
  ret ptr null
find:
  %attrs = extractvalue %Frame %frame, 7, 5
  %span.at = load ptr, ptr %attrs
  %span = load { ptr, i64 }, ptr %span.at
  %key = extractvalue { ptr, i64 } %span, 0
  %length = extractvalue { ptr, i64 } %span, 1
  %site.at = alloca ptr
  store ptr null, ptr %site.at
  %find_site = load ptr, ptr @find_site
  call void %find_site(ptr %key, i64 %length, ptr %site.at)
  %site = load ptr, ptr %site.at
  %found = icmp ne ptr %site, null
  br i1 %found, label %keep, label %fail
keep:
  %set = call { ptr, ptr } @state(%Frame %frame, i64 7, ptr %site)
  %error = extractvalue { ptr, ptr } %set, 0
  ret ptr %error
fail:
  %api = extractvalue %Frame %frame, 2
  %not_found = call ptr @error(ptr %api, i32 5, ptr @missing)
  ret ptr %not_found
}

define private void @release(ptr %site) {
  store atomic i64 1, ptr %site release, align 8
  ret void
}


; One execution. The calling thread works too, and no thread ever waits for another: the last to
; finish completes a future. So a busy thread pool can cause no deadlock.

define ptr @execute(ptr %frame.at) {
  %frame = load %Frame, ptr %frame.at
  %described = call i1 @describes(%Frame %frame)
  br i1 %described, label %done, label %find
done:
  ret ptr null
find:
  %api = extractvalue %Frame %frame, 2
  %got = call { ptr, ptr } @state(%Frame %frame, i64 8, ptr null)
  %no_state = extractvalue { ptr, ptr } %got, 0
  %failed = icmp ne ptr %no_state, null
  br i1 %failed, label %fail, label %allocate
fail:
  ret ptr %no_state
allocate:
  %site.at = extractvalue { ptr, ptr } %got, 1
  %site = load %Site, ptr %site.at
  %threads = extractvalue %Site %site, 3
  %bytes = extractvalue %Site %site, 4
  %size = add i64 %bytes, ptrtoint (ptr getelementptr (%Job, ptr null, i64 1) to i64)
  %job = call ptr @malloc(i64 %size)
  %allocated = icmp ne ptr %job, null
  br i1 %allocated, label %prepare, label %full
full:
  %exhausted = call ptr @error(ptr %api, i32 8, ptr @exhausted)
  ret ptr %exhausted
prepare:
  %stop = call ptr @stop_flag()
  %v0 = insertvalue %Job zeroinitializer, i64 %threads, 0
  %v1 = insertvalue %Job %v0, i64 1, 1
  %v2 = insertvalue %Job %v1, ptr %site.at, 3
  %v3 = insertvalue %Job %v2, ptr %api, 4
  %v4 = insertvalue %Job %v3, ptr %stop, 6
  store %Job %v4, ptr %job
  %table = getelementptr %Job, ptr %job, i64 0, i32 8
  %template = getelementptr %Site, ptr %site.at, i64 0, i32 7
  call void @llvm.memcpy.p0.p0.i64(ptr %table, ptr %template, i64 %bytes, i1 false)
  %first = extractvalue %Site %site, 5
  %step = extractvalue %Site %site, 6
  %args = extractvalue %Frame %frame, 5
  %rets = extractvalue %Frame %frame, 6
  %args.at = getelementptr i64, ptr %table, i64 %first
  %rets.at = call ptr @addresses(%List %args, ptr %args.at, i64 %step)
  call ptr @addresses(%List %rets, ptr %rets.at, i64 %step)
  %several = icmp ugt i64 %threads, 1
  br i1 %several, label %together, label %alone
alone:
  call void @work(ptr %job)
  %outcome = call ptr @outcome(ptr %job)
  call void @free(ptr %job)
  ret ptr %outcome
together:
  %created = call { ptr, ptr } @xla_with(ptr %api, i64 13, ptr null, ptr null, ptr null, i64 24)  ; Future_Create
  %future = extractvalue { ptr, ptr } %created, 1
  %ours = getelementptr %Job, ptr %job, i64 0, i32 5
  %theirs = getelementptr %Frame, ptr %frame.at, i64 0, i32 8
  store ptr %future, ptr %ours
  store ptr %future, ptr %theirs
  %context = extractvalue %Frame %frame, 3
  br label %schedule
schedule:
  %started = phi i64 [ 1, %together ], [ %more, %scheduled ]
  %answer = call { ptr, ptr } @xla_with(ptr %api, i64 11, ptr %context, ptr @help, ptr %job, i64 40)  ; ThreadPool_Schedule
  %no_pool = extractvalue { ptr, ptr } %answer, 0
  %refused = icmp ne ptr %no_pool, null
  br i1 %refused, label %do_without, label %scheduled
do_without:
  call { ptr, ptr } @xla_with(ptr %api, i64 2, ptr %no_pool, ptr null, ptr null, i64 24)  ; Error_Destroy
  call void @let_go(ptr %job)
  br label %scheduled
scheduled:
  %more = add i64 %started, 1
  %again = icmp ult i64 %more, %threads
  br i1 %again, label %schedule, label %join
join:
  call void @work_and_leave(ptr %job)
  call void @let_go(ptr %job)
  ret ptr null
}

; Writes the buffers' addresses `step` words apart. Returns where the next would go.
define private ptr @addresses(%List %list, ptr %first, i64 %step) {
entry:
  %size = extractvalue %List %list, 2
  %items = extractvalue %List %list, 4
  br label %test
test:
  %i = phi i64 [ 0, %entry ], [ %next, %body ]
  %to = phi ptr [ %first, %entry ], [ %further, %body ]
  %more = icmp ult i64 %i, %size
  br i1 %more, label %body, label %end
body:
  %buffer.at = getelementptr ptr, ptr %items, i64 %i
  %buffer = load ptr, ptr %buffer.at
  %data.at = getelementptr %Buffer, ptr %buffer, i64 0, i32 3
  %data = load ptr, ptr %data.at
  store ptr %data, ptr %to
  %next = add i64 %i, 1
  %further = getelementptr i64, ptr %to, i64 %step
  br label %test
end:
  ret ptr %to
}

; A task for XLA's thread pool.
define private void @help(ptr %job) {
entry:
  %working = getelementptr %Job, ptr %job, i64 0, i32 1
  br label %look
look:
  %count = load atomic i64, ptr %working acquire, align 8
  %over = icmp eq i64 %count, 0
  br i1 %over, label %end, label %try
try:
  %more = add i64 %count, 1
  %swap = cmpxchg ptr %working, i64 %count, i64 %more acq_rel acquire
  %joined = extractvalue { i64, i1 } %swap, 1
  br i1 %joined, label %work, label %look
work:
  call void @work_and_leave(ptr %job)
  br label %end
end:
  call void @let_go(ptr %job)
  ret void
}

define private void @work_and_leave(ptr %job) {
  call void @work(ptr %job)
  %working = getelementptr %Job, ptr %job, i64 0, i32 1
  %count = atomicrmw sub ptr %working, i64 1 acq_rel
  %last = icmp eq i64 %count, 1
  br i1 %last, label %complete, label %end
complete:
  %api.at = getelementptr %Job, ptr %job, i64 0, i32 4
  %future.at = getelementptr %Job, ptr %job, i64 0, i32 5
  %api = load ptr, ptr %api.at
  %future = load ptr, ptr %future.at
  %error = call ptr @outcome(ptr %job)
  %failed = icmp ne ptr %error, null
  %index = select i1 %failed, i64 15, i64 14  ; Future_SetError, Future_SetAvailable
  %size = select i1 %failed, i64 32, i64 24
  call { ptr, ptr } @xla_with(ptr %api, i64 %index, ptr %future, ptr %error, ptr null, i64 %size)
  br label %end
end:
  ret void
}

define private void @let_go(ptr %job) {
  %count = atomicrmw sub ptr %job, i64 1 acq_rel
  %last = icmp eq i64 %count, 1
  br i1 %last, label %free, label %end
free:
  call void @free(ptr %job)
  br label %end
end:
  ret void
}

; Takes items until there are none. A thread that gets no arena leaves them to the others.
define private void @work(ptr %job) {
  %site.at.at = getelementptr %Job, ptr %job, i64 0, i32 3
  %site.at = load ptr, ptr %site.at.at
  %site = load %Site, ptr %site.at
  %bytes = extractvalue %Site %site, 2
  %padded = add i64 %bytes, 64
  %memory = call ptr @malloc(i64 %padded)
  %allocated = icmp ne ptr %memory, null
  br i1 %allocated, label %run, label %end
run:
  %address = ptrtoint ptr %memory to i64
  %negated = sub i64 0, %address
  %gap = and i64 %negated, 63
  %arena = getelementptr i8, ptr %memory, i64 %gap
  %kernel = extractvalue %Site %site, 1
  %table = getelementptr %Job, ptr %job, i64 0, i32 8
  %next = getelementptr %Job, ptr %job, i64 0, i32 7, i64 16
  %stop.at = getelementptr %Job, ptr %job, i64 0, i32 6
  %stop = load ptr, ptr %stop.at
  call void %kernel(ptr %table, ptr %next, ptr %stop, ptr %arena)
  call void @free(ptr %memory)
  %worked = getelementptr %Job, ptr %job, i64 0, i32 2
  atomicrmw add ptr %worked, i64 1 monotonic
  br label %end
end:
  ret void
}

; The job's error, or null if its results are whole.
define private ptr @outcome(ptr %job) {
  %api.at = getelementptr %Job, ptr %job, i64 0, i32 4
  %worked.at = getelementptr %Job, ptr %job, i64 0, i32 2
  %stop.at = getelementptr %Job, ptr %job, i64 0, i32 6
  %api = load ptr, ptr %api.at
  %worked = load i64, ptr %worked.at
  %stop = load ptr, ptr %stop.at
  %flag = load volatile i64, ptr %stop
  %stopped = icmp ne i64 %flag, 0
  %idle = icmp eq i64 %worked, 0
  %failed = or i1 %stopped, %idle
  br i1 %failed, label %fail, label %succeed
fail:
  %code = select i1 %stopped, i32 1, i32 8  ; CANCELLED, RESOURCE_EXHAUSTED
  %message = select i1 %stopped, ptr @interrupted, ptr @exhausted
  %error = call ptr @error(ptr %api, i32 %code, ptr %message)
  ret ptr %error
succeed:
  ret ptr null
}


; Ctrl-C. Kernels that start between two SIGINTs share a stop flag. At a SIGINT, later kernels get
; the next flag, and the old one's number goes down a pipe to ffi.py, which may set it.

@flags = global [256 x i64] zeroinitializer
@pipe = global i32 -1
@current = private global i8 0
@pythons_handler = private global ptr null

; signal.signal() puts Python's own handler back, as notebooks do for each cell, so each call looks.
; Only that one handler is ever wrapped: another's might be calling this one.
define private ptr @stop_flag() {
  %action = alloca [32 x i64]  ; a struct sigaction, whose first field is the handler
  call i32 @sigaction(i32 2, ptr null, ptr %action)
  %handler = load ptr, ptr %action
  %is_function = icmp ugt ptr %handler, inttoptr (i64 1 to ptr)  ; and not SIG_DFL or SIG_IGN
  br i1 %is_function, label %compare, label %end
compare:
  cmpxchg ptr @pythons_handler, ptr null, ptr %handler seq_cst seq_cst
  %pythons = load atomic ptr, ptr @pythons_handler seq_cst, align 8
  %unwrapped = icmp eq ptr %handler, %pythons
  br i1 %unwrapped, label %wrap, label %end
wrap:
  store ptr @on_interrupt, ptr %action
  call i32 @sigaction(i32 2, ptr %action, ptr null)
  br label %end
end:
  %number = load atomic i8, ptr @current seq_cst, align 1
  %index = zext i8 %number to i64
  %flag = getelementptr i64, ptr @flags, i64 %index
  ret ptr %flag
}

define private void @on_interrupt(i32 %signal, ptr %info, ptr %context) {
  %old = load atomic i8, ptr @current seq_cst, align 1
  %new = add i8 %old, 1
  %index = zext i8 %new to i64
  %flag = getelementptr i64, ptr @flags, i64 %index
  store volatile i64 0, ptr %flag
  store atomic i8 %new, ptr @current seq_cst, align 1
  %pythons = load atomic ptr, ptr @pythons_handler seq_cst, align 8
  call void %pythons(i32 %signal, ptr %info, ptr %context)
  %byte = alloca i8
  store i8 %old, ptr %byte
  %pipe = load i32, ptr @pipe
  call i64 @write(i32 %pipe, ptr %byte, i64 1)
  ret void
}
