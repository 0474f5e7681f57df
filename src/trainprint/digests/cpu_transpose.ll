; Copies some rows of a transposed matrix of 32-bit words into a buffer, row after row, in tiles of 16 by 16.
; %rows is a multiple of 16, and %columns is at least 16. In %matrix, a column's words lie together, %stride apart.

define void @copy_rows(ptr noalias %matrix, i64 %rows, i64 %columns, i64 %stride, ptr noalias %buffer) nounwind {
entry:
  %tile = alloca <256 x i32>, align 64
  %last = sub i64 %columns, 16
  br label %next.columns

next.columns:
  %wanted = phi i64 [0, %entry], [%wanted.next, %columns.done]
  ; The last tile overlaps the one before it, so that it is whole.
  %column = call i64 @llvm.umin.i64(i64 %wanted, i64 %last)
  br label %next.rows

next.rows:
  %row = phi i64 [0, %next.columns], [%row.next, %rows.done]
  br label %read

read:
  %i = phi i64 [0, %next.rows], [%i.next, %read]
  %read.column = add i64 %column, %i
  %read.start = mul i64 %read.column, %stride
  %read.offset = add i64 %read.start, %row
  %read.from = getelementptr i32, ptr %matrix, i64 %read.offset
  %read.ahead = getelementptr [16 x i32], ptr %read.from, i64 %stride
  call void @llvm.prefetch.p0(ptr %read.ahead, i32 0, i32 2, i32 1)
  %read.words = load <16 x i32>, ptr %read.from, align 1
  %read.to = getelementptr <16 x i32>, ptr %tile, i64 %i
  store <16 x i32> %read.words, ptr %read.to
  %i.next = add i64 %i, 1
  %more.reads = icmp ult i64 %i.next, 16
  br i1 %more.reads, label %read, label %shuffle

; To interleave a tile's two halves four times is to transpose it.
shuffle:
  %round = phi i64 [0, %read], [%round.next, %shuffle]
  %words = load <256 x i32>, ptr %tile, align 64
  %shuffled = shufflevector <256 x i32> %words, <256 x i32> poison, <256 x i32> <$interleaving>
  store <256 x i32> %shuffled, ptr %tile, align 64
  %round.next = add i64 %round, 1
  %more.rounds = icmp ult i64 %round.next, 4
  br i1 %more.rounds, label %shuffle, label %write

write:
  %j = phi i64 [0, %shuffle], [%j.next, %write]
  %write.from = getelementptr <16 x i32>, ptr %tile, i64 %j
  %write.words = load <16 x i32>, ptr %write.from
  %write.row = add i64 %row, %j
  %write.start = mul i64 %write.row, %columns
  %write.offset = add i64 %write.start, %column
  %write.to = getelementptr i32, ptr %buffer, i64 %write.offset
  store <16 x i32> %write.words, ptr %write.to, align 1
  %j.next = add i64 %j, 1
  %more.writes = icmp ult i64 %j.next, 16
  br i1 %more.writes, label %write, label %rows.done

rows.done:
  %row.next = add i64 %row, 16
  %more.rows = icmp ult i64 %row.next, %rows
  br i1 %more.rows, label %next.rows, label %columns.done

columns.done:
  %wanted.next = add i64 %wanted, 16
  %more.columns = icmp ult i64 %wanted.next, %columns
  br i1 %more.columns, label %next.columns, label %done

done:
  ret void
}

declare i64 @llvm.umin.i64(i64, i64)
declare void @llvm.prefetch.p0(ptr, i32, i32, i32)
